// The one place where problems with a message are shown.

import { headline } from "../server/problems.js";
import { byId, element } from "./dom.js";

const box = byId("notice");
const problems = { sending: null, counting: null };
let shown = null;
let afterAction;

/** `handler` is called after the notice's button has done its work. */
export function onSolved(handler) {
  afterAction = handler;
}

/** null clears a problem. A failed send has priority, so that the next count cannot hide it. */
export function setProblem(activity, problem) {
  problems[activity] = problem;
  shown?.faults?.forEach((_, attachment) => attachment.showFault(null));
  shown = problems.sending ?? problems.counting;
  shown?.faults?.forEach((words, attachment) => attachment.showFault(words));
  const [title, detail] = shown ? [headline(shown), shown.message] : ["", ""];
  const label = shown?.action?.label ?? "";
  // A screen reader reads an alert out each time that it is written.
  if (box.textContent === title + detail + label) return;
  box.replaceChildren();
  if (shown) box.append(element("strong", {}, title), element("p", {}, detail));
  if (label) box.append(element("button", { type: "button", onclick: solve }, label));
  const [faulty] = shown?.faults?.keys() ?? [];
  faulty?.card.scrollIntoView({ block: "nearest" });
}

async function solve() {
  await shown.action.run();
  afterAction();
}
