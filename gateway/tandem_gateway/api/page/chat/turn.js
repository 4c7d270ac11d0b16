// A question and its answer, on the page.

import { copyButton } from "../ui/copy.js";
import { element } from "../ui/dom.js";
import { Answer } from "./answer.js";
import { ownReports } from "./conversation.js";
import { mediaFacts, timingFacts, usageFacts } from "./facts.js";

export class Turn {
  root;
  finishReason = null;
  #question;
  #answer = new Answer();
  #reasoning = new Text();
  #foldLabel = element("summary", {}, "Thinking…");
  #fold = element(
    "details",
    { className: "reasoning" },
    this.#foldLabel,
    element("p", { dir: "auto" }, this.#reasoning),
  );
  #waiting = element("p", { className: "waiting" });
  #facts = element("dl", { className: "facts" });
  #clock;

  constructor(question) {
    this.#question = question;
    this.root = element(
      "article",
      { className: "turn" },
      element("h2", { className: "unseen" }, "You"),
      questionView(question),
      element("h2", { className: "unseen" }, "Model"),
      this.#waiting,
      this.#answer.root,
      this.#facts,
    );
    this.root.setAttribute("aria-busy", "true");
    const startedAt = performance.now();
    const tick = () => this.#showWait((performance.now() - startedAt) / 1000);
    this.#clock = setInterval(tick, 250);
    tick();
  }

  get answer() {
    return this.#answer.text;
  }

  get hasReasoning() {
    return this.#reasoning.length > 0;
  }

  take({ choices, media, timings, usage }) {
    const [choice] = choices;
    this.#answer.append(choice?.delta.content ?? "");
    this.#addReasoning(choice?.delta.reasoning_content);
    if (this.answer || this.hasReasoning) this.#stopWaiting();
    if (this.answer) this.#endReasoning();
    this.finishReason ??= choice?.finish_reason;
    if (media) {
      this.#facts.append(...ownReports(this.#question, media).map((pair) => mediaFacts(...pair)));
    }
    if (timings) this.#facts.append(timingFacts(timings));
    if (usage) this.#facts.append(usageFacts(usage));
  }

  /** If the answer is incomplete, `note` says why. */
  end(note) {
    this.#stopWaiting();
    this.#endReasoning();
    this.root.setAttribute("aria-busy", "false");
    if (this.answer.trim()) {
      // While the answer streamed, its key may have had no request to spare for rendering.
      this.#answer.render();
      this.#answer.root.after(copyButton("Copy answer", () => this.answer));
    }
    if (note) this.#facts.before(element("p", { className: "note" }, note));
  }

  remove() {
    this.#stopWaiting();
    this.root.remove();
  }

  #addReasoning(text) {
    if (!text) return;
    if (!this.hasReasoning) {
      // Open while there is nothing else to read.
      this.#fold.open = !this.answer;
      this.#answer.root.before(this.#fold);
    }
    this.#reasoning.appendData(text);
  }

  #endReasoning() {
    if (this.#foldLabel.textContent === "Reasoning") return;
    this.#foldLabel.textContent = "Reasoning";
    if (this.answer) this.#fold.open = false;
  }

  #showWait(seconds) {
    const { media } = this.#question;
    const uploads = media.map(({ attachment }) => attachment.upload);
    const uploading = uploads.find(({ progress }) => progress !== null);
    this.#waiting.textContent = uploading
      ? `Uploading, ${Math.floor(uploading.progress * 100)}%`
      : `${media.length ? "Looking" : "Reading"}… ${Math.floor(seconds)} s`;
  }

  #stopWaiting() {
    clearInterval(this.#clock);
    this.#waiting.remove();
  }
}

function questionView({ text, media }) {
  const figures = media.map(({ attachment }) => {
    const figure = element("figure", {}, element("figcaption", { dir: "auto" }, attachment.name));
    attachment.preview.moveTo(figure, { playable: true });
    return figure;
  });
  return element(
    "div",
    { className: "question" },
    element("div", { className: "figures" }, ...figures),
    element("p", { dir: "auto" }, text),
  );
}
