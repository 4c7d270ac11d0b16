// The one place where problems with a message are shown.

import { headline } from "../server/problems.js";
import { byId, element } from "./dom.js";

const box = byId("notice");
const problems = { sending: null, counting: null };

/** null clears a problem. A failed send has priority, so that the next count cannot hide it. */
export function setProblem(activity, problem) {
  problems[activity] = problem;
  const shown = problems.sending ?? problems.counting;
  const [title, detail] = shown ? [headline(shown), shown.message] : ["", ""];
  // A screen reader reads an alert out each time that it is written.
  if (box.textContent === title + detail) return;
  box.replaceChildren();
  if (shown) box.append(element("strong", {}, title), element("p", {}, detail));
}
