// The gateway's routes. URLs are relative, so that the page works under a path prefix.

import { keyHeaders } from "./api-key.js";
import { Problem } from "./problems.js";

// With less than this left to send, the server may already have the whole file.
const BUFFERED_BYTES = 8 << 20;

export async function isReady() {
  const response = await fetch("ready").catch(() => null);
  return Boolean(response?.ok);
}

export async function modelName() {
  const response = await call("v1/models");
  return (await response.json()).data[0].id;
}

export async function tokenize(messages, signal) {
  const response = await postJson("tokenize", { messages }, signal);
  return response.json();
}

/** Resolves with the first line and the HTML of each block of `text`. */
export async function renderMarkdown(text) {
  const headers = { "Content-Type": "text/markdown" };
  const response = await call("page/markdown", { method: "POST", headers, body: text });
  return response.json();
}

/** Resolves when the first token is ready, with the answer's chunks. */
export async function complete(messages, signal) {
  const json = { messages, stream: true, stream_options: { include_usage: true } };
  const response = await postJson("v1/chat/completions", json, signal);
  return chunksOf(response.body);
}

/** Resolves with the file's id. A nearly sent file ignores `signal`, so it can be deleted by id. */
export async function uploadFile(file, signal, onProgress) {
  const response = await postFile(file, signal, onProgress);
  if (!response) throw await whyUploadBroke(file, signal);
  if (!response.ok) throw await Problem.fromResponse(response);
  return (await response.json()).id;
}

export function deleteFile(id) {
  const options = { method: "DELETE", headers: keyHeaders(), keepalive: true };
  // If this fails, the file expires by itself.
  fetch(`v1/files/${encodeURIComponent(id)}`, options).catch(() => {});
}

function postJson(path, json, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(json), signal });
}

async function call(path, options = {}) {
  const headers = { ...options.headers, ...keyHeaders() };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Problem({ code: "unreachable" });
  });
  if (!response.ok) throw await Problem.fromResponse(response);
  return response;
}

/** A browser gives the same error for a moved file, a stopped server and an early refusal. */
async function whyUploadBroke(file, signal) {
  signal.throwIfAborted();
  const firstByte = file.slice(0, 1).arrayBuffer();
  if (!(await firstByte.catch(() => null))) return new Problem({ code: "unreadable" });
  const broken = new Problem({ code: "cut", message: "It may be too large for the server." });
  return call("v1/models", { signal }).then(
    () => broken,
    (problem) => problem,
  );
}

// Unlike fetch, XMLHttpRequest reports an upload's progress. Resolves with null if it breaks.
function postFile(file, signal, onProgress) {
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
    request.onabort = request.onerror = () => resolve(null);
    const form = new FormData();
    form.append("purpose", "user_data");
    form.append("file", file);
    request.open("POST", "v1/files");
    for (const header of Object.entries(keyHeaders())) request.setRequestHeader(...header);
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
