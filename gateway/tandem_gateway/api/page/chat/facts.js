// What is shown under an answer: what the model saw, and where the time went.

import { element } from "../ui/dom.js";
import { counted, elapsed, mediaSummary, number } from "../ui/format.js";

const MAX_TIMES_UNFOLDED = 16;
const STAGES = {
  plan_s: "Planning",
  media_decode_s: "Reading media",
  tower_s: "Vision",
  queue_s: "Queue",
  prefill_s: "Prefill",
  decode_s: "Writing",
  first_token_s: "First token",
  total_s: "Total",
};

export function mediaFacts({ name, preview }, report) {
  const summary = element("p", {}, element("bdi", {}, name), ` · ${mediaSummary(report)}`);
  const times = report.kind === "video" ? [sampledTimes(report.timestamps_s, preview)] : [];
  const pages = report.pages?.length < report.page_count ? [chosenPages(report.pages)] : [];
  return row("Saw", "seen", summary, ...times, ...pages, ...warningViews(report));
}

export function warningViews(report) {
  const view = (text) => element("p", { className: "warning" }, `Warning: ${text}`);
  return (report?.warnings ?? []).map(view);
}

export function timingFacts(timings) {
  const stage = ([field, name]) =>
    element("li", {}, `${name} `, element("b", {}, elapsed(timings[field])));
  const stages = Object.entries(STAGES)
    .filter(([field]) => timings[field])
    .map(stage);
  return row("Took", "timings", element("ul", {}, ...stages));
}

export function usageFacts(usage) {
  const { prompt_tokens, completion_tokens, prompt_tokens_details } = usage;
  const cached = prompt_tokens_details.cached_tokens;
  const reuse = cached ? ` (${number(cached)} cached)` : "";
  const prompt = counted(prompt_tokens, "prompt token") + reuse;
  const reasoning = usage.completion_tokens_details.reasoning_tokens;
  const thinking = reasoning ? [counted(reasoning, "reasoning token")] : [];
  const answer = counted(completion_tokens - reasoning, "answer token");
  return row("Used", "usage", [prompt, ...thinking, answer].join(" · "));
}

function chosenPages(pages) {
  const starts = pages.filter((page, at) => pages[at - 1] !== page - 1);
  const ends = pages.filter((page, at) => pages[at + 1] !== page + 1);
  const ranges = starts.map((start, at) => (start < ends[at] ? `${start}-${ends[at]}` : start));
  return element("p", {}, `${pages.length > 1 ? "Pages" : "Page"} ${ranges.join(", ")}`);
}

function sampledTimes(times, preview) {
  const chips = times.map((time) => {
    const text = `${time.toFixed(2)} s`;
    const seeking = { type: "button", title: "Show this frame", onclick: () => preview.seek(time) };
    const chip = preview.canSeek ? element("button", seeking, text) : element("span", {}, text);
    return element("li", {}, chip);
  });
  const list = element("ul", { className: "times", ariaLabel: "Sampled times" }, ...chips);
  if (times.length <= MAX_TIMES_UNFOLDED) return list;
  const span = `From ${times[0].toFixed(2)} s to ${times.at(-1).toFixed(2)} s`;
  return element("details", {}, element("summary", {}, span), list);
}

function row(term, className, ...content) {
  return element("div", { className }, element("dt", {}, term), element("dd", {}, ...content));
}
