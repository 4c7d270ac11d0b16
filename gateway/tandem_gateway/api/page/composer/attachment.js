// An attached file, and its card in the composer.

import { warningViews } from "../chat/facts.js";
import { Upload } from "../server/upload.js";
import { byId } from "../ui/dom.js";
import { mediaSummary, number } from "../ui/format.js";
import { Preview } from "./preview.js";

export class Attachment {
  card = byId("attachment-card").content.firstElementChild.cloneNode(true);
  /** "image", "video" or "document". It is a guess until there is a report, and may be unknown. */
  kind;
  /** The server's entry in `media` for the current options, or null. */
  report = null;
  #fault = null;

  constructor(file, { onEdit, onRemove }) {
    this.name = file.name;
    this.preview = new Preview(file);
    this.upload = new Upload(file, () => this.#showState());

    Object.assign(this.#part(".name"), { textContent: file.name, title: file.name });
    this.#part(".options").setAttribute("aria-label", `Options for ${file.name}`);
    this.#part(".remove").setAttribute("aria-label", `Remove ${file.name}`);
    this.#part(".remove").addEventListener("click", () => onRemove(this));
    this.#part(".retry").addEventListener("click", () => {
      this.#part(".remove").focus();
      this.upload.retryIfFailed();
      onEdit();
    });
    this.card.addEventListener("input", () => {
      this.#checkWindow();
      this.report = this.#fault = null;
      this.#showState();
      onEdit();
    });
    // A guess, until the server has looked at the bytes.
    const isDocument = ["application/pdf", "image/tiff"].includes(file.type);
    this.#offerOptionsFor(isDocument ? "document" : file.type.match(/^(image|video)\//)?.[1]);
    this.upload.start();
  }

  showIn(list) {
    this.preview.moveTo(this.#part(".thumbnail"), { playable: false });
    list.append(this.card);
  }

  /** The options that are set, by their names in the API. */
  options() {
    const fields = [...this.card.querySelectorAll("[name]:enabled")].filter(({ value }) => value);
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    return Object.fromEntries(fields.map((field) => [field.name, valueOf(field)]));
  }

  /** Shows the size and the token count that the server reported. */
  showReport(report) {
    this.report = report;
    this.#offerOptionsFor(report.page_count ? "document" : report.kind);
    this.#showState();
  }

  /** Marks the card with the reason why it cannot be sent. null removes the mark. */
  showFault(words) {
    this.#fault = words;
    // No option would help a file that is of no known kind.
    const isUntouched = Object.keys(this.options()).length === 0;
    this.#part(".options").hidden = Boolean(words) && !this.kind && isUntouched;
    this.#showState();
  }

  discard() {
    this.card.remove();
    this.preview.discard();
    this.upload.discard();
  }

  #part(selector) {
    return this.card.querySelector(selector);
  }

  #offerOptionsFor(kind) {
    this.kind = kind;
    for (const group of this.card.querySelectorAll("fieldset")) {
      group.hidden = group.disabled = Boolean(kind) && !group.dataset.kind.split(" ").includes(kind);
    }
  }

  #checkWindow() {
    const { start_s = 0, end_s = Infinity } = this.options();
    const error = end_s > start_s ? "" : "The end must come after the start.";
    this.#part("[name=end_s]").setCustomValidity(error);
  }

  #showState() {
    const error = this.#part("input:invalid")?.validationMessage ?? this.#fault;
    const { failure } = this.upload;
    const hasFailed = Boolean(failure) && failure.status !== 401;
    this.#part(".state").textContent = error ?? this.#state();
    this.#part(".warnings").replaceChildren(...warningViews(this.report));
    this.#part(".retry").hidden = !hasFailed || failure.code === "unreadable";
    this.card.classList.toggle("faulty", Boolean(error) || hasFailed);
  }

  #state() {
    const { progress, failure } = this.upload;
    if (failure) return failure.status === 401 ? "Waiting for the API key" : "Not uploaded.";
    if (progress !== null) return `Uploading, ${Math.floor(progress * 100)}%`;
    if (!this.report) return "Uploaded";
    const { duration_s } = this.report;
    return (duration_s ? `${number(duration_s)} s · ` : "") + mediaSummary(this.report);
  }
}
