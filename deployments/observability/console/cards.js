// Throughput and latency, from the differences between samples of the running totals.

const CHART_S = 300;
const RATE_WINDOW_S = 6;
const LATENCY_WINDOW_S = 30;

// Interpolates within a bucket, as Prometheus does.
function quantile(fraction, counts, bounds) {
  let rest = fraction * sum(counts);
  for (const [index, count] of counts.entries()) {
    if (count > 0 && rest <= count) {
      const low = bounds[index - 1] ?? 0;
      return low + (((bounds[index] ?? low) - low) * rest) / count;
    }
    rest -= count;
  }
  return null;
}

// For the window that ends at each sample, calls `measure` with the window's first and last samples.
function windowed(samples, seconds, measure) {
  return samples.map((last) => {
    const first = samples.findLast((each) => each.now <= last.now - seconds) ?? samples[0];
    return first === last ? null : measure(first, last);
  });
}

function rates(samples, name) {
  const count = (sample) => sample.totals.counts[name] ?? 0;
  return windowed(samples, RATE_WINDOW_S, (first, last) => Math.max(0, count(last) - count(first)) / (last.now - first.now));
}

function latencies(samples, name, fraction, bounds) {
  return windowed(samples, LATENCY_WINDOW_S, (first, last) => {
    const counts = last.totals[name].counts.map((count, index) => count - first.totals[name].counts[index]);
    return quantile(fraction, counts, bounds);
  });
}

// A gap in the values is a gap in the line.
function line(samples, { kind, values }, top, seconds) {
  const runs = [[]];
  for (const [index, value] of values.entries()) {
    if (value == null) runs.push([]);
    else runs.at(-1).push([100 + (100 * (samples[index].now - samples.at(-1).now)) / seconds, 100 - (100 * value) / (top || 1)]);
  }
  return runs.filter((run) => run.length).flatMap((run) => [
    element("path", { "data-kind": kind, class: "area", d: `M${run[0][0]},100 L${run.join(" ")} V100` }),
    element("path", { "data-kind": kind, d: `M${run[0]} L${run.join(" ")}` }),
  ]);
}

function card(title, samples, format, [main, other], lines = [other, main]) {
  const top = Math.max(0, ...lines.flatMap((each) => each.values));
  const seconds = Math.max(30, samples.at(-1).now - samples[0].now);
  const label = (series) => (lines.includes(series) ? [swatch(series.kind), series.label] : series.label);
  return element("div", { class: "card" },
    element("h2", {}, title),
    element("div", { class: "figures legend" },
      element("span", {}, element("strong", {}, element("b", {}, format(main.values.at(-1)))), " ", label(main)),
      element("span", {}, element("b", {}, format(other.values.at(-1))), " ", label(other))),
    element("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
      lines.flatMap((each) => line(samples, each, top, seconds))),
    element("div", { class: "axis" },
      element("span", {}, seconds < 120 ? `${Math.round(seconds)} s ago` : `${Math.round(seconds / 60)} min ago`),
      element("span", {}, top ? `peak ${format(top)}` : "")));
}

function showCards(samples, bounds, generates) {
  const percentiles = (name) => [
    { label: "median", kind: "work", values: latencies(samples, name, 0.5, bounds) },
    { label: "p95", kind: "wait", values: latencies(samples, name, 0.95, bounds) },
  ];
  const level = (label, kind) => ({ label, kind, values: samples.map((each) => each.levels[label] ?? 0) });
  const output = { label: "output", kind: "work", values: rates(samples, "completion_tokens") };
  const prompt = { label: "prompt", values: rates(samples, "prompt_tokens") }; // not drawn: its bursts would flatten the output's line
  const finished = { label: "requests", values: rates(samples, "finished") };
  const input = { ...prompt, label: "input", kind: "work" };
  const own = generates ? [
    card("Tokens a second", samples, amount, [output, prompt], [output]),
    card("Time to first token", samples, duration, percentiles("first_token")),
    card("Time between tokens", samples, duration, percentiles("between_tokens")),
  ] : [
    card("Tokens a second", samples, amount, [input, finished], [input]),
    card("Time in the queue", samples, duration, percentiles("queue")),
    card("Time to reply", samples, duration, percentiles("duration")),
  ];
  byId("cards").replaceChildren(
    ...own,
    card("Requests", samples, amount, [level("running", "work"), level("waiting", "wait")]));
}

function showTotals({ counts, queue }, bounds) {
  const count = (...names) => sum(names.map((name) => counts[name] ?? 0));
  const counted = (label, tone, ...names) => [label, amount(count(...names)), count(...names) ? tone : null];
  const totals = [
    counted("Finished", null, "finished"),
    counted("Cancelled", null, "cancelled"),
    counted("Failed", "bad", "failed", "fault"),
    counted("Refused as busy", "warn", "queue_full", "unavailable"),
    counted("Refused as invalid", null, "invalid"),
    counted("Preemptions", "warn", "preemptions"),
    counted("Interruptions", "warn", "interruptions"),
    counted("Resumes", null, "resumes"),
    counted("Output tokens", null, "completion_tokens"),
    ["Queue time, p95", duration(quantile(0.95, queue.counts, bounds))],
    ["Prefix hits", percent(count("cached_tokens") / count("prompt_tokens"))],
    ...(count("draft_tokens") ? [["Drafts accepted", percent(count("accepted_tokens") / count("draft_tokens"))]] : []),
  ];
  byId("totals").replaceChildren(...totals.map(([label, value, tone]) =>
    element("div", {}, element("dt", {}, label), element("dd", { "data-tone": tone }, value))));
}
