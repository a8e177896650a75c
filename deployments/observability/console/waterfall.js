// Where one request's time went, on the ingress and on each shard.

const REFRESH_MS = 4000;

let chosen = null;

function clearWaterfall(note = "Choose a request to see where its time went.") {
  chosen = null;
  markChosenRow();
  byId("waterfall").replaceChildren(element("p", { class: "empty" }, note));
}

async function explain(id) {
  const own = (chosen = { id });
  const began = performance.now();
  markChosenRow();
  try {
    const report = await getJson(`debug/explain?${new URLSearchParams({ request_id: id })}`);
    if (own !== chosen) return;
    own.id = report.id;
    markChosenRow();
    byId("waterfall").replaceChildren(...waterfall(report));
    // Explaining a long request is costly, so the refresh slows down with it.
    const again = () => own === chosen && (document.hidden ? setTimeout(again, REFRESH_MS) : explain(report.id));
    if (!report.is_finished) setTimeout(again, Math.max(REFRESH_MS, 10 * (performance.now() - began)));
  } catch (error) {
    if (own === chosen) clearWaterfall(inPlainWords(error));
  }
}

function waterfall(report) {
  const fraction = (ms) => ms / report.duration_ms;
  const time = (ms) => duration(ms / 1000);
  const replicas = new Set(report.shards.map((shard) => shard.replica));
  const short = (process) => (replicas.size > 1 ? process : process.replace(/^replica \S+ /, ""));
  const span = ({ name, start_ms, duration_ms, count }) =>
    element("span", {
      "data-kind": name,
      title: `${name}${count > 1 ? ` × ${count}` : ""}: ${time(duration_ms)}, from ${time(start_ms)}`,
      style: { left: width(fraction(start_ms)), width: width(fraction(duration_ms)) },
    });
  const lane = ({ process, spans }) => [
    element("div", { "data-tone": process === report.waited_for ? "warn" : null }, short(process)),
    element("div", { class: "lane" }, spans.map(span)),
  ];
  return [
    element("div", { class: "heading" },
      element("h2", {}, `${report.is_finished ? "This request took" : "This request has run for"} ${time(report.duration_ms)}`),
      element("button", { onclick: () => downloadTrace({ request_id: report.id }) }, "Download its trace")),
    dim(element("code", {}, report.id), report.client_id && [" · ", element("code", {}, report.client_id)]),
    report.early_end && element("p", { class: "early-end" }, report.early_end),
    bar(report.parts.map(({ name, ms }) => [name, fraction(ms), `${name} ${time(ms)}`])),
    element("div", { class: "legend" },
      report.parts.map(({ name, ms }) => element("span", {}, swatch(name), `${name} `, element("b", {}, time(ms))))),
    element("div", { class: "lanes" },
      report.lanes.flatMap(lane),
      element("div", { class: "axis" }, [0, 1, 2, 3, 4].map((step) => element("span", {}, step ? time((report.duration_ms * step) / 4) : "0")))),
    element("ul", {},
      report.waited_for && element("li", { "data-tone": "warn" }, `The other shards waited for ${report.waited_for}.`),
      report.missing.map((name) => element("li", { "data-tone": "bad" }, `${name} did not answer.`)),
      report.notes.map((note) => element("li", {}, note))),
  ].filter(Boolean);
}
