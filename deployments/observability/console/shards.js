// The layout of each replica, with the health and load of its shards.

const POOLS = { kv_pages: "KV cache", window_pages: "Windows", states: "States" };

const isStarting = (shards) => shards.some((shard) => shard.state === "starting");

function shardState(shard, waitedFor) {
  if (shard.state === "silent") return ["bad", "no answer"];
  if (shard.state === "starting") return ["busy", "starting"];
  return waitedFor.includes(shard.name) ? ["warn", "slow"] : ["good", "ok"];
}

// `earlier` is the same shard, `seconds` ago.
function shardCard(shard, earlier, seconds, waitedFor) {
  const fraction = (name) => Math.max(0, Math.min(1, (shard[name] - earlier?.[name]) / seconds));
  const [tone, state] = shardState(shard, waitedFor);
  const facts = shard.pid ? [shard.device, `node ${shard.node.slice(0, 6)}`, `pid ${shard.pid}`] : [];
  if (shard.weight_bytes) facts.unshift(`${amount(shard.weight_bytes / 2 ** 20)} MiB`);
  const [busy, waiting] = [fraction("busy_s") || 0, fraction("waiting_s") || 0];
  return element("div", { class: "shard", "data-tone": tone, "data-name": shard.name },
    element("div", { class: "row" },
      element("span", {}, element("b", {}, `Rank ${shard.rank} `), shard.busy_s ? dim(percent(fraction("busy_s")), " working") : null),
      pill(tone, state)),
    bar([["work", busy, `working ${percent(busy)}`], ["wait", waiting, `waiting ${percent(waiting)}`]]),
    dim(facts.join(" · ")));
}

function engineLoad(engine) {
  const pool = ([name, label]) => {
    const use = engine[`${name}_in_use`] / engine[name];
    return element("div", { class: "row pool", title: `${amount(engine[`${name}_in_use`])} of ${amount(engine[name])}` },
      dim(`${label} ${percent(use)}`), bar([[use > 0.9 ? "wait" : "work", use]]));
  };
  return element("div", { class: "row load" },
    dim(`Sequences: ${engine.running_sequences} running · ${engine.waiting_sequences} waiting`),
    Object.entries(POOLS).filter(([name]) => engine[name]).map(pool));
}

function showShards(stats, earlier, seconds, waitedFor) {
  const before = ({ name, pid }) => earlier?.shards?.find((each) => each.name === name && each.pid === pid);
  const card = (shard) => shardCard(shard, before(shard), seconds, waitedFor);
  const stage = ([number, shards]) => {
    const layers = shards.find((shard) => shard.layers)?.layers;
    return element("div", { class: "stage" },
      dim(`Stage ${number}`, layers && ` · layers ${layers.join("–")}`),
      shards.sort((a, b) => a.rank - b.rank).map(card));
  };
  const replicas = [...Map.groupBy(stats.shards, (shard) => shard.replica)].map(([name, shards]) =>
    element("div", { class: "replica" },
      element("div", { class: "heading" },
        element("h3", {}, "Replica ", element("code", {}, name)),
        stats.engines[name] && engineLoad(stats.engines[name])),
      element("div", { class: "stages" }, [...Map.groupBy(shards, (shard) => shard.stage)].sort(([a], [b]) => a - b).map(stage))));
  const none = stats.sleep === "asleep" ? "No shard is running. The next request starts a replica." : "No shard is running.";
  byId("replicas").replaceChildren(...(replicas.length ? replicas : [element("p", { class: "empty" }, none)]));
}

function shardAlerts(models, waitedFor) {
  const unready = (model, shards, sleep) =>
    sleep || isStarting(shards) ? ["busy", `${model} is starting. Requests wait for it.`] : ["bad", `${model} has no replica that is ready. Requests wait for one.`];
  return Object.entries(models).flatMap(([model, { shards, ready_replicas, sleep }]) => [
    ...(ready_replicas || sleep === "asleep" ? [] : [unready(model, shards, sleep)]),
    ...shards.filter((shard) => shard.state === "silent").map(({ name }) => ["bad", `${model}: ${name} does not answer.`]),
    ...shards.filter(({ name }) => waitedFor.includes(name)).map(({ name }) => ["warn", `${model}: the other shards wait for ${name}.`]),
  ]);
}
