// What is shown of a whole source: its facts, its summary and its alert intervals.

import { button, byId, element } from "./dom.js";
import { STATES, cellElements, paragraph } from "./entry.js";
import { clockOf, counted, dotted, duration, hundredths, number } from "./format.js";
import { Pager } from "./pager.js";
import { job } from "./store.js";

const MOMENTS_PER_PAGE = 8;
const ROUNDING_S = 0.5;

const lengthOf = (source) => source.end > source.start && duration(source.end - source.start);

export function sourceButton(source, onclick) {
  const failed = new Map(source.states).get("failed");
  const chip = (kind, text) => element("span", { className: `chip ${kind}` }, text);
  const facts = element(
    "span",
    { className: "chips muted" },
    // Several rows may be parts of one file.
    source.start && source.end && !source.origin ? clockOf(source).span(source) : lengthOf(source),
    source.intervals && chip("raised", counted(source.intervals.length, "alert")),
    failed && chip("cut", `${number(failed)} failed`),
  );
  return button("source", onclick, element("bdi", {}, source.name ?? "No file"), facts);
}

export class SourcePanels {
  constructor(onPlay) {
    const moment = (span, ...children) => {
      const time = button("time", () => onPlay(span.start), this.clock.span(span));
      return element("li", {}, time, ...children);
    };
    const pager = (list, nav, draw) =>
      new Pager(byId(list), [byId(nav)], MOMENTS_PER_PAGE, (page) => page.map(draw));
    this.sections = pager("sections", "section-pages", (section) =>
      moment(section, paragraph("answer", section.text)),
    );
    this.intervals = pager("intervals", "interval-pages", (interval) => {
      const { name, start, end, probability } = interval;
      const facts = `${duration(end - start)}, up to ${hundredths(probability)}`;
      return moment(
        interval,
        element("bdi", { className: "chip raised" }, name),
        element("span", { className: "muted" }, facts),
      );
    });
  }

  show(source) {
    this.clock = clockOf(source);
    const states = source.states.map(
      ([state, count]) => `${number(count)} ${(STATES.get(state) ?? state).toLowerCase()}`,
    );
    byId("source-name").textContent = source.name ?? "No file";
    const facts = [this.clock.began, lengthOf(source), states.join(", ")];
    byId("source-about").textContent = dotted(...facts);
    byId("source-cells").replaceChildren(...cellElements(source.cells));

    const intervals = source.intervals ?? [];
    byId("alerts").hidden = !job.alerts.length;
    byId("alert-count").textContent = counted(intervals.length, "alert");
    this.intervals.show(intervals);

    byId("summary").hidden = !job.hasSummaries;
    byId("summary-text").replaceChildren(...this.#summary(source));
    const sections = source.summary?.sections ?? [];
    const isRepeat = sections.length === 1 && sections[0].text === source.summary.text;
    byId("parts").hidden = isRepeat || !sections.length;
    byId("part-count").textContent = counted(sections.length, "section");
    this.sections.show(sections);
  }

  #summary({ summary, ...source }) {
    const remedy = "Run tandem summarize again.";
    if (!summary) return [paragraph("warning", `This source has no summary. ${remedy}`)];
    const warnings = [...summary.warnings];
    if (summary.start > source.start + ROUNDING_S || summary.end < source.end - ROUNDING_S) {
      const [covered, all] = [summary, source].map(this.clock.span);
      warnings.unshift(`It covers only ${covered}, of ${all}. ${remedy}`);
    }
    return [paragraph("answer", summary.text), ...warnings.map((w) => paragraph("warning", w))];
  }
}
