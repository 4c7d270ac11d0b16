// The API key, held in memory, and the prompt for it.

import { byId } from "../ui/dom.js";

const dialog = byId("key-dialog");
const field = byId("key");
let key = "";
let declined = false;
let openPrompt = null;

byId("key-cancel").addEventListener("click", () => dialog.close());

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});

/**
 * Repeats `request(headers)` until its key is accepted or the user gives up.
 * After the user has cancelled the prompt, a `background` request does not open it again.
 */
export async function withKey(request, { background = false } = {}) {
  for (;;) {
    const tried = key;
    const response = await request(keyHeaders());
    if (response.status !== 401) return response;
    if (key !== tried) continue;
    if (background && declined) return response;
    openPrompt ??= promptForKey();
    await openPrompt;
    if (declined) return response;
  }
}

async function promptForKey() {
  byId("key-refused").textContent = key ? "The server did not accept that key." : "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  declined = dialog.returnValue !== "use";
  if (!declined) key = field.value.trim();
  field.value = "";
  openPrompt = null;
}
