// Draws one source along a time axis: thumbnails, the state of each window, and the alerts.

import { byId, element, isTaken } from "./dom.js";
import { STATES, briefly, stateClass } from "./entry.js";
import { clockOf } from "./format.js";
import { hasThumbnail, job, thumbnailUrl } from "./store.js";

const STEPS_S = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200,
];
const DAY_S = 86400;
const FILM_CELL_PX = 104;
const TICK_PX = 84;
const ZOOM = 3;
const NARROWEST_S = 10;

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Returns the position of the last item that starts at or before the time, or else 0. */
export function positionAt(sorted, time) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (sorted[middle].start <= time) low = middle;
    else high = middle - 1;
  }
  return low;
}

export class Tracks {
  #root = byId("tracks");
  #windows = [];
  #matches = null;
  #time = null;

  /** `onChoose` gets a time, and whether to play it. */
  constructor(onChoose) {
    this.onChoose = onChoose;
    const root = this.#root;
    root.onclick = (event) => onChoose(this.#timeOf(event), true);
    root.onpointermove = (event) => event.pointerType === "mouse" && this.#showTip(event);
    root.onpointerleave = () => (byId("tip").hidden = true);
    root.onkeydown = (event) => this.#onKey(event);
    byId("zoom-in").onclick = () => this.#zoom(1 / ZOOM);
    byId("zoom-out").onclick = () => this.#zoom(ZOOM);
    byId("earlier").onclick = () => this.#look(this.from - this.length / 2, this.length);
    byId("later").onclick = () => this.#look(this.from + this.length / 2, this.length);
    new ResizeObserver(() => this.#draw()).observe(byId("axis"));
  }

  /** `windows` all have times. */
  show(source, windows) {
    Object.assign(this, { source, clock: clockOf(source) });
    this.#windows = windows;
    this.pictured = windows.filter(hasThumbnail);
    this.#time = null;
    byId("chart").hidden = byId("zoom").hidden = !windows.length;
    if (!windows.length) return;
    const key = (kind, label) => element("li", {}, element("i", { className: kind }), label);
    byId("legend").replaceChildren(
      ...source.states.map(([state]) => key(stateClass(state), STATES.get(state) ?? state)),
      ...(job.alerts.length ? [key("raised", "Alert")] : []),
    );
    Object.assign(this.#root, { ariaValueMin: source.start, ariaValueMax: source.end });
    this.#look(source.start, Infinity);
  }

  showMatches(indexes) {
    this.#matches = indexes && new Set(indexes);
    this.#draw();
  }

  moveTo(time) {
    if (!this.#windows.length) return;
    const wasInView = this.#time === null || this.#isInView(this.#time);
    const isJump = Math.abs(time - this.#time) > 1;
    this.#time = time;
    // A playing video does not pull the view back, if the user has moved it away.
    if (!this.#isInView(time) && (wasInView || isJump)) {
      this.#look(time - this.length / 2, this.length);
    }
    const item = this.#windows[positionAt(this.#windows, time)];
    this.#root.ariaValueNow = time;
    this.#root.ariaValueText = `${this.clock.span(item)}. ${briefly(item)}`;
    this.#drawPlayhead();
  }

  #isInView = (time) => time >= this.from && time <= this.from + this.length;
  #share = (time) => Math.max(0, Math.min(1, (time - this.from) / this.length));

  #timeOf(event) {
    const { left, width } = this.#root.getBoundingClientRect();
    return this.from + this.length * Math.max(0, Math.min(1, (event.clientX - left) / width));
  }

  #look(from, length) {
    const { start, end } = this.source;
    this.length = Math.min(Math.max(length, NARROWEST_S), end - start) || 1;
    this.from = Math.max(start, Math.min(from, end - this.length));
    byId("zoom-in").ariaDisabled = this.length <= NARROWEST_S;
    byId("zoom-out").ariaDisabled = this.length >= end - start;
    byId("earlier").ariaDisabled = this.from <= start;
    byId("later").ariaDisabled = this.from >= end - this.length;
    this.#draw();
  }

  #zoom(factor) {
    const isShown = this.#time !== null && this.#isInView(this.#time);
    const centre = isShown ? this.#time : this.from + this.length / 2;
    const length = Math.max(this.length * factor, NARROWEST_S);
    this.#look(centre - length / 2, length);
  }

  #onKey(event) {
    const windows = this.#windows;
    const at = positionAt(windows, this.#time);
    const jump = Math.ceil(windows.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -jump, PageDown: jump };
    const move = { ...moves, Home: -at, End: windows.length }[event.key];
    const factor = { "+": 1 / ZOOM, "=": 1 / ZOOM, "-": ZOOM }[event.key];
    if (isTaken(event)) return;
    if (move !== undefined) {
      this.onChoose(windows[Math.max(0, Math.min(windows.length - 1, at + move))].start, false);
    } else if (factor) this.#zoom(factor);
    else if (event.key === "Enter" || event.key === " ") this.onChoose(this.#time, true);
    else return;
    event.preventDefault();
  }

  #showTip(event) {
    const [tip, time] = [byId("tip"), this.#timeOf(event)];
    const item = this.#windows[positionAt(this.#windows, time)];
    const text = time > item.end ? "No line covers this time." : briefly(item);
    tip.replaceChildren(element("b", {}, this.clock.at(Math.floor(time))), " ", text.slice(0, 160));
    tip.hidden = false;
    const room = this.#root.clientWidth - tip.offsetWidth;
    tip.style.left = `${this.#share(time) * room}px`;
  }

  #draw() {
    const width = this.#root.clientWidth;
    if (!this.#windows.length || !width) return;
    const to = this.from + this.length;
    const isVisible = ({ start, end }) => end > this.from && start < to;
    const windows = this.#windows.filter(isVisible);
    const lane = (label, ...shapes) => {
      const box = { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none" };
      return element("div", {}, label, svgElement("svg", box, ...shapes));
    };
    const shape = (kind, spans, heightOf) =>
      svgElement("path", { class: kind, d: this.#path(spans, width, heightOf) });
    const inState = (state) => windows.filter((item) => stateClass(item.state) === state);
    const lanes = [lane("", ...[...STATES.keys()].map((state) => shape(state, inState(state))))];
    for (const [name, question] of job.alerts) {
      const intervals = (this.source.intervals ?? []).filter((each) => each.name === name);
      const valueOf = (item) => item.alerts?.find(([each]) => each === name)?.[1] ?? 0;
      const raised = windows.filter((item) => valueOf(item) >= job.threshold);
      const threshold = svgElement("path", {
        class: "threshold",
        d: `M0 ${1 - job.threshold}H${width}`,
      });
      const label = element("p", {}, element("bdi", { className: "label" }, name), question);
      const shapes = [
        shape("interval", intervals.filter(isVisible)),
        shape("low", windows, valueOf),
        shape("raised", raised, valueOf),
      ];
      lanes.push(lane(label, ...shapes, threshold));
      lanes.at(-1).className = "alert-lane";
    }
    if (this.#matches) {
      const matches = windows.filter((item) => this.#matches.has(item.index));
      lanes.push(lane(element("p", {}, "Matches"), shape("match", matches)));
    }
    byId("lanes").replaceChildren(...lanes);
    this.#drawFilm(width);
    this.#drawAxis(width);
    this.#drawPlayhead();
  }

  /** Every span is at least a pixel wide. Spans in the same pixels are drawn once. */
  #path(spans, width, heightOf = () => 1) {
    const heights = new Float32Array(width);
    for (const span of spans) {
      const left = Math.min(width - 1, Math.round(width * this.#share(span.start)));
      const right = Math.max(left + 1, Math.round(width * this.#share(span.end)));
      const height = heightOf(span);
      for (let x = left; x < right; x++) heights[x] = Math.max(heights[x], height);
    }
    const steps = [...heights].map((y, x) => (y === heights[x - 1] ? "" : `H${x}V${1 - y}`));
    return `M0 1${steps.join("")}H${width}V1Z`;
  }

  /** Each cell has a thumbnail from its own time, or none. */
  #drawFilm(width) {
    const count = Math.max(3, Math.round(width / FILM_CELL_PX));
    const half = this.length / count / 2;
    const cells = Array.from({ length: count }, (_, at) => {
      const middle = this.from + (2 * at + 1) * half;
      const near = positionAt(this.pictured, middle);
      const distance = ({ start, end }) => Math.max(0, start - middle, middle - end);
      const [item] = this.pictured.slice(near, near + 2).sort((a, b) => distance(a) - distance(b));
      const reach = item && Math.max(half, (item.end - item.start) / 2);
      const isNear = item && Math.abs((item.start + item.end) / 2 - middle) <= reach;
      return isNear ? element("img", { src: thumbnailUrl(item), alt: "" }) : element("span");
    });
    byId("film").hidden = !this.pictured.length;
    byId("film").replaceChildren(...cells);
  }

  #drawAxis(width) {
    const least = (this.length * TICK_PX) / width;
    const step = STEPS_S.find((each) => each >= least) ?? Math.ceil(least / DAY_S) * DAY_S;
    const { shift } = this.clock;
    const ticks = [];
    for (let at = Math.ceil((this.from + shift) / step) * step - shift; ; at += step) {
      if (width * (1 - this.#share(at)) < TICK_PX * 0.6) break;
      ticks.push(element("span", {}, this.clock.tick(at, step)));
      ticks.at(-1).style.left = `${100 * this.#share(at)}%`;
    }
    byId("axis").replaceChildren(...ticks);
  }

  #drawPlayhead() {
    byId("playhead").hidden = this.#time === null || !this.#isInView(this.#time);
    byId("playhead").style.left = `${100 * this.#share(this.#time)}%`;
  }
}
