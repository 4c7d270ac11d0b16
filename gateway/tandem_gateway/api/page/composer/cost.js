// Shows the token count of the conversation and the unsent message, from /tokenize.

import { ownReports } from "../chat/conversation.js";
import { tokenize } from "../server/api.js";
import { byId } from "../ui/dom.js";
import { number } from "../ui/format.js";
import { setProblem } from "../ui/notice.js";

const TYPING_PAUSE_MS = 200;
const label = byId("cost");

export class CostMeter {
  #conversation;
  #latest = null;
  #timer;
  #counting = null;

  constructor(conversation) {
    this.#conversation = conversation;
  }

  /** Counts `question` once typing pauses. With null, shows nothing. */
  update(question) {
    this.#latest = question;
    clearTimeout(this.#timer);
    if (!question) {
      this.abandonCount();
      this.#show("", null);
      return;
    }
    label.textContent ||= "Counting…";
    label.setAttribute("aria-busy", "true");
    this.#timer = setTimeout(() => this.#count(), TYPING_PAUSE_MS);
  }

  /** Called when the media changes. Typing does not cancel, as probing a video can take long. */
  abandonCount() {
    this.#counting?.abort();
    this.#counting = null;
  }

  async #count() {
    if (this.#counting) return;
    const question = this.#latest;
    const { signal } = (this.#counting = new AbortController());
    const outcome = await this.#conversation.submit(question, tokenize, signal).then(
      (cost) => ({ cost }),
      (problem) => ({ problem }),
    );
    if (signal.aborted) return;
    this.#counting = null;
    if (question !== this.#latest) this.update(this.#latest);
    else if (outcome.problem) this.#show("", outcome.problem);
    else this.#showCost(question, outcome.cost);
  }

  #showCost(question, { count, max_model_len, media }) {
    for (const [attachment, report] of ownReports(question, media)) attachment.showReport(report);
    const tooLong = {
      code: "context_length_exceeded",
      message: "Use fewer frames or pages, low detail or less text, or reset the chat.",
    };
    // An answer needs room for one token at least.
    const fits = count < max_model_len;
    this.#show(`${number(count)} of ${number(max_model_len)} tokens`, fits ? null : tooLong);
  }

  #show(text, problem) {
    label.textContent = text;
    label.setAttribute("aria-busy", "false");
    label.classList.toggle("faulty", Boolean(problem));
    setProblem("counting", problem);
  }
}
