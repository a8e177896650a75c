// The table of recent requests.

const STATE_TONES = { waiting: "warn", preempted: "warn", interrupted: "warn", prefilling: "busy", running: "busy", finished: "good", failed: "bad" };

// What the loss of an engine has done to a request, unless its state says so.
function lossNote({ state, interruptions, resumes }) {
  if (!interruptions || state === "interrupted") return null;
  const title = `Engines lost: ${interruptions}. Resumes: ${resumes}.`;
  return element("div", { class: "dim", title }, resumes && state !== "failed" ? "resumed" : "interrupted");
}

function requestCells(request, longest) {
  const { state, queue_s, first_token_s, duration_s } = request;
  // How a request's time divides is known only from its first output.
  const [queued, begun] = [queue_s ?? duration_s, first_token_s ?? duration_s];
  const times = queue_s == null ? [["before any output", duration_s]] : [["queue", queued], ["prefill", begun - queued], ["decode", duration_s - begun]];
  const cached = request.cached_tokens ? `${amount(request.cached_tokens)} from the prefix cache` : null;
  const number = (text, title) => element("td", { class: "number", title }, text);
  return [
    element("td", { class: "state", title: request.cause }, pill(STATE_TONES[state], state), lossNote(request)),
    number(amount(request.prompt_tokens || null), cached),
    number(amount(request.completion_tokens)),
    ...[queue_s, first_token_s, duration_s].map((seconds) => number(duration(seconds))),
    element("td", { class: "times", "aria-hidden": "true" },
      bar(times.map(([kind, seconds]) => [kind, seconds / longest, `${kind} ${duration(seconds)}`]))),
  ];
}

// Both ids are shown, since a client's own UUID cannot be told from the one that Serve's proxy makes up.
function newRow({ id, client_id, began_at }) {
  return element("tr", { "data-id": id, onclick: () => explain(id) },
    element("td", { class: "began dim" }, clockTime(began_at)),
    element("td", { class: "ids" },
      element("button", { class: "quiet", title: `${client_id ?? ""}\n${id}`.trim() },
        client_id && element("code", {}, client_id),
        element("code", { class: client_id && "dim" }, id))));
}

// Rows are reused, and are not reordered while hovered or focused, so that the user can select one.
function showRequests(requests) {
  const body = byId("rows");
  const order = byId("order").value;
  const rows = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  const longest = Math.max(...requests.map((request) => request.duration_s));
  const key = (request) => request[order] ?? request.duration_s;
  const sorted = requests.toSorted((a, b) => key(b) - key(a)).map((request) => {
    const row = rows.get(request.id) ?? newRow(request);
    [...row.cells].slice(2).forEach((cell) => cell.remove());
    row.append(...requestCells(request, longest));
    return row;
  });
  if (!body.matches(":hover, :has(:focus-visible)")) body.replaceChildren(...sorted);
  byId("no-rows").hidden = body.rows.length > 0;
  markChosenRow();
}

function markChosenRow() {
  for (const row of byId("rows").rows) row.setAttribute("aria-current", row.dataset.id === chosen?.id);
}

byId("find").onsubmit = (event) => {
  event.preventDefault();
  explain(byId("find-id").value.trim());
};
