// A button that copies text.

import { announce, element } from "./dom.js";

const FEEDBACK_MS = 1500;

export function copyButton(name, getText) {
  const button = element("button", { type: "button", className: "copy", ariaLabel: name }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    announce(`${button.textContent}.`);
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only localhost has navigator.clipboard.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    removeEventListener("copy", fill);
    return isCopied;
  }
}
