// The API key, held in memory, and the prompt for it.

import { byId } from "../ui/dom.js";

const dialog = byId("key-dialog");
const field = byId("key");
let key = "";

byId("key-cancel").addEventListener("click", () => dialog.close());

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});

/**
 * Resolves with whether the user gave a key. The prompt takes the focus, so only Send or a click
 * may open it. Otherwise the rest of a question would be typed in as the key.
 */
export async function promptForKey() {
  byId("key-refused").textContent = key ? "The server did not accept that key." : "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const isGiven = dialog.returnValue === "use";
  if (isGiven) key = field.value.trim();
  field.value = "";
  return isGiven;
}
