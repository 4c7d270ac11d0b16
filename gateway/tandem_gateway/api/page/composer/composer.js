// The message being written: its text, its attachments, and the button that sends or stops.

import { announce, belongsToInputMethod, byId } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { Attachment } from "./attachment.js";

const form = byId("composer");
const box = byId("message");
const list = byId("attachments");
const button = byId("send");

export class Composer {
  #attachments = [];
  #answering = false;
  #handlers;

  /** `handlers` has onTextEdit, onMediaEdit, onSend and onStop. */
  constructor(handlers) {
    this.#handlers = handlers;
    box.addEventListener("input", () => {
      fitBoxToText();
      handlers.onTextEdit();
    });
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("keydown", (event) => this.#onKey(event));
    button.addEventListener("click", (event) => {
      // The second half of a double click would undo the first.
      if (event.detail > 1) return;
      this.focus();
      if (this.#answering) handlers.onStop();
      else this.#send();
    });
  }

  set answering(answering) {
    this.#answering = answering;
    button.textContent = answering ? "Stop" : "Send";
  }

  /** What is in the composer, even if it is empty or invalid. */
  draft() {
    const text = box.value.trim();
    const media = this.#attachments.map((attachment) => ({
      attachment,
      options: attachment.options(),
    }));
    return { text, media };
  }

  /** Null while there is nothing that could be sent. */
  question() {
    const draft = this.draft();
    return (draft.text || draft.media.length) && form.checkValidity() ? draft : null;
  }

  attach(files) {
    const handlers = { onEdit: this.#handlers.onMediaEdit, onRemove: (one) => this.#remove(one) };
    for (const file of files) {
      const attachment = new Attachment(file, handlers);
      this.#attachments.push(attachment);
      attachment.showIn(list);
    }
    list.scrollTop = list.scrollHeight;
    announce(`${counted(this.#attachments.length, "file")} attached.`);
    this.#handlers.onMediaEdit();
    this.focus();
  }

  /** Puts back a question that got no answer, before anything that was typed since. */
  restore({ text, media }) {
    this.#attachments.unshift(...media.map(({ attachment }) => attachment));
    for (const attachment of this.#attachments) attachment.showIn(list);
    box.value = [text, box.value].filter(Boolean).join("\n");
    fitBoxToText();
  }

  empty() {
    this.#attachments = [];
    list.replaceChildren();
    box.value = "";
    fitBoxToText();
  }

  focus() {
    // On a phone, the keyboard would cover the answer.
    if (!matchMedia("(pointer: coarse)").matches) box.focus();
  }

  #onKey(event) {
    if (event.key !== "Enter" || event.shiftKey || belongsToInputMethod(event)) return;
    if (!event.target.matches("textarea, input")) return;
    event.preventDefault();
    if (event.target !== box) box.focus();
    else if (!event.repeat && !this.#answering) this.#send();
  }

  #send() {
    const question = form.reportValidity() && this.question();
    if (!question) return;
    this.empty();
    this.#handlers.onSend(question);
  }

  #remove(attachment) {
    this.#attachments = this.#attachments.filter((other) => other !== attachment);
    attachment.discard();
    this.#handlers.onMediaEdit();
    this.focus();
  }
}

function fitBoxToText() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
