// Connects the parts of the page, and handles each question from sending to its answer.

import { Conversation } from "./chat/conversation.js";
import { Reset } from "./chat/reset.js";
import { showTurn } from "./chat/transcript.js";
import { Turn } from "./chat/turn.js";
import { explain } from "./composer/advice.js";
import { Composer } from "./composer/composer.js";
import { CostMeter } from "./composer/cost.js";
import { receiveFiles } from "./composer/file-input.js";
import { complete } from "./server/api.js";
import { promptForKey } from "./server/api-key.js";
import { headline, isOutage, Problem } from "./server/problems.js";
import { announce, belongsToInputMethod, byId } from "./ui/dom.js";
import { onSolved, setProblem } from "./ui/notice.js";
import { showModel, watchServer } from "./ui/status.js";

const conversation = new Conversation();
const meter = new CostMeter(conversation, (problem) => report("counting", problem));
const composer = new Composer({ onTextEdit, onMediaEdit, onSend: ask, onStop: stop });
const reset = new Reset(conversation, composer);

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

function report(activity, problem) {
  if (problem && isOutage(problem)) watchServer(recover);
  if (problem?.status === 401) problem.action = { label: "Enter key", run: enterKey };
  setProblem(activity, problem);
}

/** The cause of a problem is gone, so its notice is cleared and the failed work is done again. */
function recover() {
  setProblem("counting", null);
  conversation.retryFailedUploads(composer.draft());
  onMediaEdit();
}

/** Resolves with false if the user gives up. */
async function enterKey() {
  while (await promptForKey()) {
    if (await showModel()) return true;
  }
  return false;
}

/** Resolves with the answer's chunks. */
async function send(question, signal) {
  for (;;) {
    try {
      conversation.retryFailedUploads(question);
      return await conversation.submit(question, complete, signal);
    } catch (error) {
      if (signal.aborted) throw error;
      if (error.status !== 401) throw await explain(error, question, conversation, signal);
      if (!(await enterKey())) throw error;
    }
  }
}

async function ask(question) {
  reset.forget();
  const turn = new Turn(question);
  const controller = new AbortController();
  const { signal } = controller;
  setPending({ question, turn, controller });
  setProblem("sending", null);
  showTurn(turn);
  announce("Waiting for the answer.");
  let problem = new Problem({ code: "cut" });
  try {
    for await (const chunk of await send(question, signal)) {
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
    watchServer(recover);
    return;
  }
  withdrawTurn();
  report("sending", problem);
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

function afterReplacing(words) {
  onMediaEdit();
  announce(words);
  composer.focus();
}

byId("reset").addEventListener("click", () => {
  stop();
  reset.run();
  afterReplacing("The chat is empty.");
});
byId("undo").addEventListener("click", () => {
  reset.undo();
  afterReplacing("The chat is back.");
});
addEventListener("beforeunload", (event) => {
  if (pending || !reset.hasNothingToLose) event.preventDefault();
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || belongsToInputMethod(event)) return;
  if (!event.target.closest("dialog")) stop();
});
onSolved(() => {
  recover();
  composer.focus();
});
receiveFiles((files) => composer.attach(files));
composer.focus();
watchServer(recover);
