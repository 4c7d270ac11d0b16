// The header's line about the server.

import { isReady, modelName } from "../server/api.js";
import { byId } from "./dom.js";

const POLL_MS = 2000;
const label = byId("model");
let waiting = false;
let named = false;

/** Does nothing once the model's name is shown. */
export async function showModel() {
  if (waiting || named) return;
  waiting = true;
  while (!(await isReady())) {
    label.textContent = "Waiting for the server…";
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  // An error is ignored here, because the first message will report it.
  label.textContent = await modelName().catch(() => "");
  named = Boolean(label.textContent);
  waiting = false;
}
