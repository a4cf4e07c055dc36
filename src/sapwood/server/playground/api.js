// Talks to the server. Paths are relative, so that the page works under a proxy's prefix.
"use strict";

class KeyError extends Error {}

async function request(path, { body, signal } = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("The API key has characters that cannot be sent");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("Cannot reach the server");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused this API key" : "The server needs an API key");
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `HTTP ${response.status} from /${path}`);
}

async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection closed before the reply ended");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Returns a function from a name under `vllm:` to its values, one for each set of labels.
async function readMetrics(signal) {
  const text = await (await request("metrics", { signal })).text();
  const samples = [...text.matchAll(/^vllm:(\w+)(?:\{.*\})? (\S+)/gm)];
  return (name) => samples.filter((match) => match[1] === name).map((match) => Number(match[2]));
}
