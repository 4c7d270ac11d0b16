// Connects the parts of the page, and handles each question from sending to its answer.

import { Conversation } from "./chat/conversation.js";
import { clearTurns, showTurn } from "./chat/transcript.js";
import { Turn } from "./chat/turn.js";
import { Composer } from "./composer/composer.js";
import { CostMeter } from "./composer/cost.js";
import { receiveFiles } from "./composer/file-input.js";
import { complete } from "./server/api.js";
import { headline, Problem } from "./server/problems.js";
import { announce, belongsToInputMethod, byId } from "./ui/dom.js";
import { setProblem } from "./ui/notice.js";
import { showModel } from "./ui/status.js";

const conversation = new Conversation();
const meter = new CostMeter(conversation);
const composer = new Composer({ onTextEdit, onMediaEdit, onSend: ask, onStop: stop });

// The question that is being answered, with its turn and its AbortController.
let pending = null;

function recount() {
  // The next message's token count includes the pending answer, so it waits for that.
  meter.update(pending ? null : composer.question());
}

function onTextEdit() {
  setProblem("sending", null);
  recount();
}

function onMediaEdit() {
  meter.abandonCount();
  onTextEdit();
}

async function ask(question) {
  const turn = new Turn(question);
  const controller = new AbortController();
  const { signal } = controller;
  setPending({ question, turn, controller });
  setProblem("sending", null);
  showTurn(turn);
  announce("Waiting for the answer.");
  let problem = new Problem({ code: "cut" });
  try {
    conversation.retryFailedUploads(question);
    for await (const chunk of await conversation.submit(question, complete, signal)) {
      if (signal.aborted) break;
      if (chunk.error) throw new Problem(chunk.error);
      turn.take(chunk);
    }
  } catch (error) {
    problem = error;
  }
  // stop() has already ended this turn, and another turn may be pending.
  if (signal.aborted) return;
  if (turn.finishReason) keepTurn(noteOnFinished(turn));
  else fail(problem);
  showModel();
}

function noteOnFinished({ finishReason, answer, hasReasoning }) {
  const onlyReasoning = hasReasoning && !answer.trim();
  if (finishReason === "length") {
    return onlyReasoning
      ? "There is no answer: the context filled up while the model thought. Reset to start again."
      : "The answer was cut short, because the context is full. Reset to start again.";
  }
  if (onlyReasoning) return "The model thought, but gave no answer.";
  return answer.trim() ? "" : "The model gave an empty answer.";
}

function fail(problem) {
  pending.controller.abort();
  if (pending.turn.answer) {
    keepTurn(`This answer is unfinished. ${headline(problem)} ${problem.message}`.trim());
    return;
  }
  withdrawTurn();
  setProblem("sending", problem);
}

function stop() {
  if (!pending) return;
  pending.controller.abort();
  if (pending.turn.answer) {
    keepTurn("Stopped.");
    return;
  }
  withdrawTurn();
  announce("Stopped. Your message is back in the box.");
}

function keepTurn(note) {
  const { question, turn } = pending;
  turn.end(note);
  conversation.add(question, turn.answer);
  announce(`${turn.answer} ${note}`);
  setPending(null);
}

/** A question with no answer at all goes back to the composer, so the roles still alternate. */
function withdrawTurn() {
  pending.turn.remove();
  composer.restore(pending.question);
  setPending(null);
}

function setPending(next) {
  pending = next;
  composer.answering = Boolean(next);
  recount();
}

function reset() {
  stop();
  composer.clear();
  conversation.clear();
  clearTurns();
  onMediaEdit();
  announce("The chat is empty.");
  composer.focus();
}

byId("reset").addEventListener("click", reset);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || belongsToInputMethod(event)) return;
  if (!event.target.closest("dialog")) stop();
});
receiveFiles((files) => composer.attach(files));
composer.focus();
showModel();
