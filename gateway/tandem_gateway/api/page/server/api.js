// The gateway's routes. URLs are relative, so that the page works under a path prefix.

import { keyHeaders, withKey } from "./api-key.js";
import { Problem } from "./problems.js";

// With less than this left to send, the server may already have the whole file.
const BUFFERED_BYTES = 8 << 20;

export async function isReady() {
  const response = await fetch("ready").catch(() => null);
  return Boolean(response?.ok);
}

export async function modelName() {
  const response = await call("v1/models", { background: true });
  return (await response.json()).data[0].id;
}

export async function tokenize(messages, signal) {
  const response = await call("tokenize", { json: { messages }, signal, background: true });
  return response.json();
}

/** Resolves when the first token is ready, with the answer's chunks. */
export async function complete(messages, signal) {
  const json = { messages, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { json, signal });
  return chunksOf(response.body);
}

/** Resolves with the file's id. A nearly sent file ignores `signal`, so it can be deleted by id. */
export async function uploadFile(file, signal, onProgress) {
  const response = await withKey((headers) => postFile(file, headers, signal, onProgress));
  if (!response.ok) throw await Problem.fromResponse(response);
  return (await response.json()).id;
}

export function deleteFile(id) {
  const options = { method: "DELETE", headers: keyHeaders(), keepalive: true };
  // If this fails, the file expires by itself.
  fetch(`v1/files/${encodeURIComponent(id)}`, options).catch(() => {});
}

async function call(path, { json, signal, background }) {
  const request = (headers) =>
    fetch(path, {
      method: json ? "POST" : "GET",
      headers: json ? { ...headers, "Content-Type": "application/json" } : headers,
      body: JSON.stringify(json),
      signal,
    }).catch(() => {
      throw new Problem({ code: "unreachable" });
    });
  const response = await withKey(request, { background });
  if (!response.ok) throw await Problem.fromResponse(response);
  return response;
}

// Unlike fetch, XMLHttpRequest reports an upload's progress.
function postFile(file, headers, signal, onProgress) {
  return new Promise((resolve, reject) => {
    if (signal.aborted) return reject(signal.reason);
    const request = new XMLHttpRequest();
    let unsent = file.size;
    request.upload.onprogress = ({ loaded, total }) => {
      unsent = total - loaded;
      onProgress(loaded / total);
    };
    signal.addEventListener("abort", () => {
      if (unsent > BUFFERED_BYTES) request.abort();
    });
    request.onload = () => resolve(new Response(request.response, { status: request.status }));
    request.onabort = request.onerror = () => {
      const message = "It may also be too large, or no longer readable on this device.";
      reject(new Problem({ code: "unreachable", message }));
    };
    const form = new FormData();
    form.append("purpose", "user_data");
    form.append("file", file);
    request.open("POST", "v1/files");
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.send(form);
  });
}

async function* chunksOf(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    // A broken connection also ends the chunks. The caller sees that finish_reason is missing.
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
