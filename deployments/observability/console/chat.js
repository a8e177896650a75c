// A chat with the chosen model.

const MAX_ANSWER_TOKENS = 1024;

let conversation = [];
let answering = null; // the AbortController of the reply that is streaming

async function* streamedEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The answer was cut off.");
}

function putBack(content) {
  byId("chat-text").value = [content, byId("chat-text").value].filter(Boolean).join("\n");
}

// The messages in the log are exactly those of the next turn. One that gets no answer goes back into the box.
async function answer(content, signal) {
  const log = byId("messages");
  const turns = conversation; // clearing the chat replaces `conversation`
  const question = { role: "user", content };
  const [reasoning, text] = [element("div", { class: "dim" }), element("div", { class: "text" })];
  const asked = element("div", { class: "message user" }, content);
  const bubble = element("div", { class: "message assistant" }, reasoning, text);
  const grow = (change) => {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    change();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  };
  const mark = (kind, note) => grow(() => bubble.append(element("div", { class: kind }, note)));
  log.querySelector(".unsent")?.remove();
  log.append(asked, bubble);
  log.scrollTop = log.scrollHeight;
  let id = null;
  let hasFailed = false;
  try {
    const body = { model: byId("model").value, messages: [...turns, question], max_tokens: MAX_ANSWER_TOKENS, stream: true };
    const headers = { "Content-Type": "application/json" };
    const response = await call("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
    id = response.headers.get("X-Reply-Id");
    for await (const { error, choices } of streamedEvents(response)) {
      if (error) throw new Error(error.message);
      grow(() => {
        reasoning.append(choices[0].delta.reasoning ?? "");
        text.append(choices[0].delta.content ?? "");
      });
      if (choices[0].finish_reason === "length") mark("ending dim", "Cut off at the limit of tokens");
    }
  } catch (error) {
    hasFailed = !signal.aborted;
    if (hasFailed) mark("failure", inPlainWords(error));
    else mark("ending dim", "Stopped");
  }
  if (hasFailed && !text.textContent && !reasoning.textContent) {
    asked.remove();
    bubble.className = "unsent";
    mark("dim", "Your message is back in the box.");
    putBack(content);
  } else {
    turns.push(question, { role: "assistant", content: text.textContent, reasoning: reasoning.textContent || undefined });
  }
  const show = () => explain(id).then(() => byId("waterfall").scrollIntoView({ block: "nearest", behavior: "smooth" }));
  if (id) grow(() => bubble.append(element("button", { class: "quiet", onclick: show }, "Where did the time go?")));
}

function clearChat() {
  answering?.abort();
  conversation = [];
  byId("messages").replaceChildren();
}

byId("chat-form").onsubmit = async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = byId("chat-text").value.trim();
  if (!content) return;
  byId("chat-text").value = "";
  byId("chat-send").textContent = "Stop";
  answering = new AbortController();
  await answer(content, answering.signal);
  byId("chat-send").textContent = "Send";
  answering = null;
};

byId("chat-text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) byId("chat-form").requestSubmit();
};

byId("chat-clear").onclick = clearChat;
