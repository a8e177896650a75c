// Polls the server while the page is in view, and asks for the key.

const STATUS_PERIOD_MS = 2000;
const LOADS_PERIOD_MS = 5000;
const RESTART_NOTICE_MS = 300_000;

let samples = []; // each has `now` and `models`, and the last is the latest status
let waitedFor = [];
let restartNotice = null; // the timer that removes it

function setHealth(tone, text) {
  byId("health").dataset.tone = tone;
  if (byId("health").textContent !== text) byId("health").textContent = text;
}

function showModels(names) {
  const select = byId("model");
  if (String(names) !== String([...select.options].map((option) => option.value))) {
    select.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  return select.value;
}

function show() {
  const { models, kinds, bounds, now } = samples.at(-1);
  const model = showModels(Object.keys(models));
  const stats = models[model];
  const own = samples.filter((each) => each.models[model]).map((each) => ({ now: each.now, ...each.models[model] }));
  const earlier = own.findLast((each) => each.shards && each.now <= now - RATE_WINDOW_S) ?? own.find((each) => each.shards);
  showCards(own, bounds, kinds[model] === "generation");
  showTotals(stats.totals, bounds);
  showShards(stats, earlier, now - earlier.now, waitedFor);
  showRequests(stats.requests);
  byId("chat").hidden = kinds[model] !== "generation";
  setAlerts("shards", shardAlerts(models, waitedFor));
  const ready = stats.ready_replicas;
  if (ready) setHealth("good", `${ready} ${ready > 1 ? "replicas" : "replica"} ready`);
  else if (stats.sleep === "asleep") setHealth("good", "Asleep");
  else if (stats.sleep || isStarting(stats.shards)) setHealth("busy", "Starting");
  else setHealth("bad", "No replica ready");
}

// The requests and figures on the page were those of a server that is gone.
function startAfresh() {
  samples = [];
  waitedFor = [];
  byId("rows").replaceChildren();
  clearWaterfall();
  for (const link of byId("messages").querySelectorAll("button")) link.remove();
  setAlerts("restart", [["warn", `The server has restarted, as seen at ${clockTime(Date.now() / 1000)}. Its earlier requests are gone.`]]);
  clearTimeout(restartNotice);
  restartNotice = setTimeout(setAlerts, RESTART_NOTICE_MS, "restart", []);
}

function setLocked(isLocked) {
  byId("key-form").hidden = !isLocked;
  for (const part of [document.querySelector("main"), byId("model"), byId("trace"), byId("alerts")]) part.hidden = isLocked;
}

async function updateStatus() {
  try {
    const { history, ...status } = await getJson(`debug/status?since=${samples.at(-1)?.now ?? 0}`);
    const known = samples.at(-1)?.ingresses;
    if (known && !known.some((name) => status.ingresses.includes(name))) startAfresh();
    const earlier = [...samples, ...history].filter((each) => each.now > status.now - CHART_S && each.now < status.now);
    samples = [...earlier.sort((a, b) => a.now - b.now), status];
    setLocked(false);
    setAlerts("status", []);
    document.querySelector("main").classList.remove("stale");
    show();
  } catch (error) {
    if (error.status === 401) return askForKey();
    setHealth("bad", "Not connected");
    const since = samples.length ? ` The page shows how things stood at ${clockTime(samples.at(-1).now)}.` : "";
    setAlerts("status", [["bad", inPlainWords(error) + since]]);
    setAlerts("shards", []);
    document.querySelector("main").classList.add("stale");
  }
}

// With tracing off, no shard is reported as slow.
async function updateLoads() {
  const { shards } = await getJson("debug/shards?seconds=10").catch(() => ({ shards: [] }));
  waitedFor = shards.filter((shard) => shard.is_waited_for).map((shard) => shard.name);
}

function askForKey() {
  if (sessionStorage.getItem("key")) byId("key-note").textContent = "That key is wrong.";
  sessionStorage.removeItem("key");
  setHealth("warn", "Locked");
  setLocked(true);
  byId("key").focus();
}

async function poll(update, periodMs) {
  if (!document.hidden && byId("key-form").hidden) await update();
  setTimeout(poll, periodMs, update, periodMs);
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  updateStatus();
};

byId("trace").onsubmit = (event) => {
  event.preventDefault();
  const seconds = byId("trace-seconds").value;
  downloadTrace(seconds ? { seconds } : {});
};

byId("model").onchange = () => {
  clearChat();
  show();
};
byId("order").onchange = show;

clearWaterfall();
poll(updateStatus, STATUS_PERIOD_MS);
poll(updateLoads, LOADS_PERIOD_MS);
