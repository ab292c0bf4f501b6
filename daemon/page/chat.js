// The conversation.

import { chunksOf, element, request } from "./daemon.js";

const field = (id) => document.getElementById(id);
const turns = field("turns");
let messages = [];
let underWay = null; // the AbortController of the answer that is coming

function requestBody(question) {
  const system = field("system").value ? [{ role: "system", content: field("system").value }] : [];
  const body = { messages: [...system, ...messages, question], stream: true, stream_options: { include_usage: true } };
  for (const name of ["temperature", "seed", "max_tokens"]) {
    if (field(name).value !== "") body[name] = Number(field(name).value);
  }
  if (field("thinking").value) body.chat_template_kwargs = { enable_thinking: field("thinking").value === "on" };
  return body;
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function keepingUp(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

function addAnswer() {
  const view = { reasoning: new Text(), text: new Text(), note: element("div", "note") };
  view.fold = element("details", "", element("summary", "", "Reasoning"), element("div", "reasoning", view.reasoning));
  view.fold.hidden = view.fold.open = true;
  turns.append(element("div", "turn assistant", view.fold, element("div", "text", view.text), view.note));
  turns.scrollTop = turns.scrollHeight;
  return view;
}

function summary(usage, seconds, wasCut) {
  const tokens = usage.completion_tokens;
  const rate = tokens > 1 && seconds > 0 ? ` at ${((tokens - 1) / seconds).toFixed(1)} a second` : "";
  const cached = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  return `${tokens} tokens${rate} · ${cached}${wasCut ? " · cut short by a limit" : ""}`;
}

async function stream(question, view, signal) {
  let nChunks = 0, firstToken = 0, wasCut = false;
  for await (const { choices: [choice], usage } of chunksOf(await request("v1/chat/completions", requestBody(question), signal))) {
    if (++nChunks === 2) firstToken = performance.now(); // The first chunk has only the role.
    wasCut ||= choice?.finish_reason === "length";
    keepingUp(() => {
      view.reasoning.appendData(choice?.delta.reasoning_content ?? "");
      view.text.appendData(choice?.delta.content ?? "");
      view.fold.hidden = view.reasoning.length === 0;
      if (usage) view.note.textContent = summary(usage, (performance.now() - firstToken) / 1000, wasCut);
    });
  }
}

function setUnderWay(controller) {
  underWay = controller;
  field("send").hidden = controller !== null;
  field("stop").hidden = controller === null;
}

/** An answer that was stopped stays in the conversation. A question that got none goes back into the box. */
async function ask(content) {
  const question = { role: "user", content }, conversation = messages;
  turns.append(element("div", "turn user text", content));
  const view = addAnswer();
  setUnderWay(new AbortController());
  let isAnswered = true;
  try {
    await stream(question, view, underWay.signal);
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    view.note.classList.toggle("error", !wasStopped);
    keepingUp(() => (view.note.textContent = wasStopped ? "Stopped." : error.message));
    isAnswered = view.text.length + view.reasoning.length > 0;
  }
  const reasoning = view.reasoning.data || undefined;
  if (isAnswered) conversation.push(question, { role: "assistant", content: view.text.data, reasoning_content: reasoning });
  else if (conversation === messages) field("message").value ||= content;
  setUnderWay(null);
}

field("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = field("message").value;
  if (underWay || !content.trim()) return;
  field("message").value = "";
  ask(content);
});
field("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  field("ask").requestSubmit();
});
field("stop").addEventListener("click", () => underWay?.abort());
field("clear").addEventListener("click", () => {
  underWay?.abort();
  messages = [];
  turns.replaceChildren();
});
