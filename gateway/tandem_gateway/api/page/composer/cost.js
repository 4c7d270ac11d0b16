// Shows the token count of the conversation and the unsent message, from /tokenize.

import { ownReports } from "../chat/conversation.js";
import { tokenize } from "../server/api.js";
import { Problem } from "../server/problems.js";
import { byId } from "../ui/dom.js";
import { number } from "../ui/format.js";
import { explain } from "./advice.js";

const TYPING_PAUSE_MS = 200;
const label = byId("cost");

export class CostMeter {
  #conversation;
  #onProblem;
  #latest = null;
  #timer;
  #counting = null;

  /** `onProblem` gets each count's problem, or null. */
  constructor(conversation, onProblem) {
    this.#conversation = conversation;
    this.#onProblem = onProblem;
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
    let { text = "", problem } = await this.#costOf(question, signal).catch((problem) => ({
      problem,
    }));
    if (problem && question === this.#latest) {
      problem = await explain(problem, question, this.#conversation, signal);
    }
    if (signal.aborted) return;
    this.#counting = null;
    if (question === this.#latest) this.#show(text, problem);
    else this.update(this.#latest);
  }

  async #costOf(question, signal) {
    const cost = await this.#conversation.submit(question, tokenize, signal);
    signal.throwIfAborted();
    const { count, max_model_len, media } = cost;
    for (const [attachment, report] of ownReports(question, media)) attachment.showReport(report);
    // An answer needs room for one token at least.
    const problem = count < max_model_len ? null : new Problem({ code: "context_length_exceeded" });
    return { text: `${number(count)} of ${number(max_model_len)} tokens`, problem };
  }

  #show(text, problem) {
    label.textContent = text;
    label.setAttribute("aria-busy", "false");
    label.classList.toggle("faulty", Boolean(problem));
    this.#onProblem(problem);
  }
}
