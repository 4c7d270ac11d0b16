// The header's line about the server.

import { isReady, modelName } from "../server/api.js";
import { byId } from "./dom.js";

const POLL_MS = 1000;
const label = byId("model");
let waiting = false;

/** Resolves with whether the server accepts the key. */
export async function showModel() {
  const { name, problem } = await modelName().then(
    (name) => ({ name }),
    (problem) => ({ problem }),
  );
  // Another error is ignored here, because the next message will report it.
  const needsKey = problem?.status === 401;
  label.textContent = needsKey ? "Needs an API key" : (name ?? "");
  return !needsKey;
}

/** If the server is down, waits for it and then calls `onBack`. */
export async function watchServer(onBack) {
  if (waiting) return;
  waiting = true;
  let wasDown = false;
  while (!(await isReady())) {
    wasDown = true;
    label.textContent = "Waiting for the server…";
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  waiting = false;
  showModel();
  if (wasDown) onBack();
}
