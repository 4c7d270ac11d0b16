// The text of one line: its answers, its alerts and its problems.

import { element } from "./dom.js";
import { duration, hundredths } from "./format.js";
import { isRaised, marked } from "./search.js";
import { job } from "./store.js";

export const STATES = new Map([
  ["captioned", "Answered"],
  ["still", "Still"],
  ["offline", "Offline"],
  ["behind", "Behind"],
  ["failed", "Failed"],
]);
const EXPLAINED = new Map([
  ["still", "Nothing changed."],
  ["behind", "Skipped, to catch up with the source."],
]);

export const stateClass = (state) => (STATES.has(state) ? state : "offline");
export const paragraph = (className, text, ...before) =>
  element("p", { className, dir: "auto" }, ...before, ...marked(text));

function problemOf(item) {
  const lasted = item.end > item.start && item.state !== "failed";
  const state = STATES.get(item.state) ?? item.state;
  const label = lasted ? `${state} for ${duration(item.end - item.start)}` : state;
  return [`${label}.`, item.problem ?? EXPLAINED.get(item.state) ?? ""];
}

export function briefly(item) {
  return item.state === "captioned" ? (item.answers?.[0][1] ?? "") : problemOf(item).join(" ");
}

export function textElements(item) {
  const made = (item.answers ?? []).map(([name, text]) => {
    const title = new Map(job.questions).get(name) ?? "";
    const label = name !== job.captionName && element("bdi", { className: "label", title }, name);
    return text.trim()
      ? paragraph("answer", text.trim(), label)
      : paragraph("muted", "The answer is empty.", label);
  });
  if (item.state !== "captioned") {
    const [label, text] = problemOf(item);
    made.push(paragraph(`problem ${stateClass(item.state)}`, text, element("b", {}, label), " "));
  }
  made.push(...(item.warnings ?? []).map((warning) => paragraph("warning", warning)));
  const chips = (item.alerts ?? []).map(([name, value]) => {
    const className = isRaised(value) ? "chip raised" : "chip";
    const title = new Map(job.alerts).get(name);
    const shown = value === null ? "?" : hundredths(value);
    return element("span", { className, title }, element("bdi", {}, name), ` ${shown}`);
  });
  for (const name of item.cut ?? []) {
    const text = item.answers?.length > 1 ? `Cut short: ${name}` : "Cut short";
    chips.push(element("span", { className: "chip cut", title: "It reached --max-tokens." }, text));
  }
  return chips.length ? [...made, element("p", { className: "chips" }, ...chips)] : made;
}

export function cellElements(cells = []) {
  const rows = cells.flatMap(([name, text]) => [
    element("dt", { dir: "auto" }, name),
    element("dd", { dir: "auto" }, ...marked(text)),
  ]);
  return rows.length ? [element("dl", {}, ...rows)] : [];
}
