// Empties the chat, and keeps it until the next message so that the user can have it back.

import { byId } from "../ui/dom.js";
import { replaceTurns } from "./transcript.js";

const undoButton = byId("undo");

export class Reset {
  #conversation;
  #composer;
  #kept = null;

  constructor(conversation, composer) {
    this.#conversation = conversation;
    this.#composer = composer;
  }

  get hasNothingToLose() {
    const { text, media } = this.#composer.draft();
    return this.#conversation.isEmpty && !text && !media.length;
  }

  run() {
    // A second click must not replace what the first one kept.
    if (this.hasNothingToLose) return;
    this.forget();
    const draft = this.#composer.draft();
    const attachments = this.#conversation.attachments(draft);
    for (const { upload } of attachments) upload.discard();
    this.#composer.empty();
    const [history, nodes] = [this.#conversation.replace([]), replaceTurns([])];
    this.#kept = { draft, attachments, history, nodes };
    undoButton.hidden = false;
  }

  undo() {
    const { draft, history, nodes } = this.#kept;
    this.#conversation.replace(history);
    replaceTurns(nodes);
    this.#composer.restore(draft);
    this.#kept = null;
    undoButton.hidden = true;
  }

  forget() {
    for (const attachment of this.#kept?.attachments ?? []) attachment.discard();
    this.#kept = null;
    undoButton.hidden = true;
  }
}
