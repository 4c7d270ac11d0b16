// Receives files that are chosen, dropped or pasted.

import { byId } from "../ui/dom.js";

export function receiveFiles(onFiles) {
  const picker = byId("picker");
  const hint = byId("drop-hint");
  const offer = (files) => files.length && onFiles([...files]);

  for (const id of ["attach", "choose"]) byId(id).addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    offer(picker.files);
    // Without this, choosing the same file again would fire no change event.
    picker.value = "";
  });

  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy text together with a picture of it. Paste only the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    offer(files);
  });

  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    hint.hidden = false;
  });
  // The hint covers the window, so leaving it is leaving the page.
  hint.addEventListener("dragleave", () => (hint.hidden = true));
  hint.addEventListener("pointermove", () => (hint.hidden = true));
  addEventListener("drop", (event) => {
    hint.hidden = true;
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    offer(event.dataTransfer.files);
  });
}
