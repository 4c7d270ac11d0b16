// The search box and the filter.

import { byId, element, isTaken } from "./dom.js";
import { number } from "./format.js";
import { items, job } from "./store.js";

const TYPING_PAUSE_MS = 200;
const LONGEST_TASK_MS = 40;
let words = [];

export const isRaised = (value) => value !== null && value >= job.threshold;
export const raisedIn = (item) => (item.alerts ?? []).filter(([, value]) => isRaised(value));

function filters() {
  const totals = new Map(job.totals);
  const total = (...kinds) => kinds.reduce((sum, kind) => sum + (totals.get(kind) ?? 0), 0);
  const inState = (label, ...states) => [label, total(...states), (i) => states.includes(i.state)];
  const has = (name) => (item) => raisedIn(item).some(([raised]) => raised === name);
  return [
    ["All", job.counts.lines, () => true],
    ...job.raised.map(([name, count]) => [`Alert: ${name}`, count, has(name)]),
    inState("Errors", "failed"),
    ["Warnings", total("warned"), (item) => item.warnings],
    ["Cut short", total("cut"), (item) => item.cut],
    ...[inState("Gaps", "offline", "behind"), inState("Still", "still")].filter(([, n]) => n),
  ];
}

function textOf(item, source) {
  const cells = item.cells ?? source.cells ?? [];
  const values = [...(item.answers ?? []), ...cells].map(([, text]) => text);
  const names = [...(item.files ?? []).map(({ name }) => name), ...raisedIn(item).map(([n]) => n)];
  return [...values, ...names, source.name, item.problem, ...(item.warnings ?? [])].join("\n");
}

/** Returns text nodes, with a mark around each word of the search. */
export function marked(text) {
  if (!words.length) return [text];
  const parts = text.split(new RegExp(`(${words.join("|")})`, "iu"));
  return parts.map((part, at) => (at % 2 ? element("mark", {}, part) : part));
}

/**
 * Calls `onFound` with the indexes of the matching items, or with null if all are wanted. It also
 * gets their number of lines, which is higher if an item is a stretch of skipped windows.
 */
export function setUpSearch({ status, onFound, sourceOf = () => ({}) }) {
  const [box, select, choices] = [byId("search"), byId("filter"), filters()];
  select.append(...choices.map(([label, count]) => new Option(`${label} (${number(count)})`)));
  let latest = 0;
  let timer;

  async function search() {
    const mine = ++latest;
    const phrases = [...box.value.matchAll(/"([^"]+)"|[^\s"]+/g)].map((m) => m[1] ?? m[0]);
    words = phrases.map((phrase) => phrase.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
    if (!words.length && !select.selectedIndex) return onFound(null);
    const patterns = words.map((word) => new RegExp(word, "iu"));
    const isWanted = choices[select.selectedIndex][2];
    const found = [];
    let lines = 0;
    let pausedAt = performance.now();
    for await (const chunk of items.chunks()) {
      if (performance.now() - pausedAt > LONGEST_TASK_MS && mine === latest) {
        status.textContent = `Searching… ${Math.floor((100 * chunk[0].index) / items.count)}%`;
        await new Promise((resume) => setTimeout(resume));
        pausedAt = performance.now();
      }
      if (mine !== latest) return;
      for (const item of chunk.filter(isWanted)) {
        const text = words.length ? textOf(item, sourceOf(item)) : "";
        if (!patterns.every((pattern) => pattern.test(text))) continue;
        found.push(item.index);
        lines += item.count ?? 1;
      }
    }
    if (mine === latest) onFound(found, lines);
  }

  select.onchange = search;
  box.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_PAUSE_MS);
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || isTaken(event)) return;
    event.preventDefault();
    box.select();
    box.focus();
  });
  if (box.value) search(); // It was typed while the page loaded.
}
