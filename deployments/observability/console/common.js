// Helpers for the other scripts. All are joined into one module, in the order that page.py gives.

const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes: nothing on this page is ever parsed as HTML.
function element(tag, attributes, ...children) {
  const isDrawing = tag === "svg" || tag === "path";
  const node = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const pill = (tone, text) => element("span", { class: "pill", "data-tone": tone }, text);
const dim = (...children) => element("span", { class: "dim" }, ...children);
const swatch = (kind) => element("i", { "data-kind": kind });
const width = (fraction) => `${100 * Math.max(0, fraction)}%`;

function bar(parts, attributes = {}) {
  const segments = parts.map(([kind, fraction, title]) => element("span", { "data-kind": kind, title, style: { width: width(fraction) } }));
  return element("div", { class: "bar", ...attributes }, segments);
}

function duration(seconds) {
  if (seconds == null) return "–";
  const [value, unit] = seconds < 0.9995 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${value.toFixed(value < 9.95 ? 1 : 0)} ${unit}`;
}

const amount = (value) => value?.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }) ?? "–";
const percent = (fraction) => (Number.isFinite(fraction) ? `${Math.round(100 * fraction)}%` : "–");
const clockTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
const sum = (values) => values.reduce((total, value) => total + value, 0);

// The browser's own messages, such as "Failed to fetch", say nothing.
function inPlainWords(error) {
  if (error.name === "TimeoutError") return "The server took too long to answer.";
  return error.name === "TypeError" ? "The server cannot be reached." : error.message;
}

// An HTTP error is thrown with its `status`.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header takes bytes, and the server compares the key's UTF-8.
  const authorization = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const base = location.origin + location.pathname.replace(/\/?$/, "/"); // the application may have a route prefix
  const response = await fetch(base + path, { ...options, headers: { ...options.headers, ...authorization } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const getJson = async (path) => (await call(path, { signal: AbortSignal.timeout(30_000) })).json();

const alerts = new Map();

// Replaces the alerts of one source. Each is a tone and a text.
function setAlerts(source, own) {
  if (JSON.stringify(own) === JSON.stringify(alerts.get(source) ?? [])) return; // or a screen reader would repeat them
  alerts.set(source, own);
  const lines = [...alerts.values()].flat().map(([tone, text]) => element("p", { "data-tone": tone }, text));
  byId("alerts").replaceChildren(...lines);
}

// Uses fetch, because a plain link cannot send the API key.
async function downloadTrace(query) {
  try {
    const response = await call(`debug/trace?${new URLSearchParams(query)}`);
    const href = URL.createObjectURL(await response.blob());
    element("a", { href, download: response.headers.get("Content-Disposition").split('"')[1] }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    setAlerts("download", [["bad", `No trace: ${inPlainWords(error)}`]]);
    setTimeout(() => setAlerts("download", []), 10_000);
  }
}
