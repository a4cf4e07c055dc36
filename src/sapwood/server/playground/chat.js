// The conversation.
"use strict";

const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "answer": {"type": "string"},
    "sure": {"type": "boolean"}
  },
  "required": ["answer", "sure"],
  "additionalProperties": false
}`;
const FOLLOW_PIXELS = 60;

let conversation = [];
let inFlight = null;

class ReplyView {
  text = "";
  #began = performance.now();
  #first;
  #usage;
  #note;

  constructor(parent, isJson) {
    this.reasoning = add(parent, "p", "reasoning");
    this.content = add(parent, "p", isJson ? "content json" : "content");
    this.facts = add(parent, "p", "facts");
  }

  push({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (content || reasoning) this.#first ??= performance.now();
    if (reasoning) this.reasoning.append(reasoning);
    if (content) this.content.append(content);
    if (choice?.finish_reason === "length") this.#note = "cut by the token limit";
    this.text += content ?? "";
    this.#usage = usage ?? this.#usage;
  }

  finish(note = this.#note) {
    const ended = performance.now();
    const fact = (text, className) => add(this.facts, "span", className, text);
    if (this.#first) fact(`first token ${duration(this.#first - this.#began)}`);
    if (this.#usage) {
      // Counted by the server, since one chunk may carry several tokens.
      const { completion_tokens: output, prompt_tokens: prompt } = this.#usage;
      const cached = this.#usage.prompt_tokens_details.cached_tokens;
      fact(`${figure(output)} token${output === 1 ? "" : "s"} in ${duration(ended - this.#began)}`);
      if (output > 1 && ended > this.#first) {
        fact(`${figure((1000 * (output - 1)) / (ended - this.#first))} tokens/s`);
      }
      fact(`${figure(cached)} of ${figure(prompt)} prompt tokens cached`);
    }
    if (note) fact(note, "note");
  }
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${figure(ms / 1000)} s`;
}

function responseFormat() {
  const source = byId("schema").value.trim();
  if (!source) return undefined;
  try {
    return { type: "json_schema", json_schema: { name: "reply", schema: JSON.parse(source) } };
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

function requestBody(messages) {
  const system = byId("system").value.trim();
  const numberIn = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);
  return {
    model: byId("model").value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: numberIn("temperature"),
    max_tokens: numberIn("limit"),
    response_format: responseFormat(),
    stream: true,
    // On every chunk, so that a reply that is stopped has its counts too.
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const box = byId("scroller");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

async function ask(content, signal) {
  const earlier = conversation; // A new chat replaces it, and must not get this turn.
  const question = { role: "user", content };
  const turn = add(byId("messages"), "article");
  add(turn, "p", "question", content);
  const reply = new ReplyView(turn, Boolean(byId("schema").value.trim()));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  try {
    for await (const chunk of streamChat(requestBody([...earlier, question]), signal)) {
      following(() => reply.push(chunk));
    }
    following(() => reply.finish());
  } catch (error) {
    if (!signal.aborted && !reply.text) {
      turn.remove();
      throw error;
    }
    following(() => reply.finish(signal.aborted ? "stopped" : error.message));
  }
  earlier.push(question, { role: "assistant", content: reply.text });
}

function setInFlight(controller) {
  inFlight = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("messages").ariaBusy = String(Boolean(controller));
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = byId("message").value;
  if (inFlight || !content.trim()) return;
  byId("message").value = byId("problem").textContent = "";
  byId("message").focus();
  setInFlight(new AbortController());
  try {
    await ask(content, inFlight.signal);
  } catch (error) {
    byId("problem").textContent = error.message;
    byId("message").value ||= content;
  } finally {
    setInFlight(null);
  }
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("stop").addEventListener("click", () => inFlight?.abort());

byId("clear").addEventListener("click", () => {
  inFlight?.abort();
  conversation = [];
  byId("messages").replaceChildren();
  byId("problem").textContent = "";
});

byId("example").addEventListener("click", () => (byId("schema").value = EXAMPLE_SCHEMA));
