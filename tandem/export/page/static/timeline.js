// The page of a job with windows. It shows one source at a time, and searches all of them.

import { button, byId, element } from "./dom.js";
import { paragraph, stateClass, textElements } from "./entry.js";
import { clockOf, counted, number } from "./format.js";
import { Pager } from "./pager.js";
import { Player } from "./player.js";
import { raisedIn, setUpSearch } from "./search.js";
import { SourcePanels, sourceButton } from "./source.js";
import { items, range, storedSources, thumbnailUrl } from "./store.js";
import { Tracks, positionAt } from "./tracks.js";

const WINDOWS_PER_PAGE = 50;
const SOURCES_PER_PAGE = 30;

export class Timeline {
  source = null;
  windows = []; // Those of the source that have times.
  current = null;
  matches = null;
  #opened = Promise.resolve();

  async start() {
    this.sources = await storedSources.get(range(0, storedSources.count));
    const seek = (time, plays) => this.choose(this.#windowAt(time), plays, time);
    this.tracks = new Tracks(seek);
    this.panels = new SourcePanels((time) => seek(time, true));
    this.player = new Player(
      (time) => this.#follow(time + this.playerOffset),
      () => this.#playNextClip(),
    );
    byId("screen").append(this.player.root);
    byId("now-close").onclick = () => this.choose(this.current, false);

    const navs = [byId("window-pages-top"), byId("window-pages")];
    this.list = new Pager(byId("window-list"), navs, WINDOWS_PER_PAGE, async (indexes) =>
      (await items.get(indexes)).map((item) => this.#row(item)),
    );
    const sourceNavs = [byId("source-pages")];
    this.sourceList = new Pager(byId("source-list"), sourceNavs, SOURCES_PER_PAGE, (page) =>
      page.map((source) => this.#sourceRow(source)),
    );
    byId("timeline").hidden = false;
    byId("sources").hidden = this.sources.length === 1;
    this.isWide = matchMedia("(min-width: 75rem)");
    (this.isWide.onchange = () => (byId("sources").open = this.isWide.matches))();
    this.#listSources(this.sources);
    await this.#show(this.sources[0]);
    setUpSearch({
      status: byId("window-count"),
      sourceOf: (item) => this.sources[item.source],
      onFound: (matches, lines) => this.#showMatches(matches, lines),
    });
  }

  /** Selects a window, and a time in it. */
  async choose(item, plays, time = item.start) {
    await this.#open(this.sources[item.source]);
    if (this.source.index !== item.source) return;
    const at = Math.max(item.start ?? 0, Math.min(time ?? 0, item.end ?? Infinity));
    this.#select(item, at);
    this.list.reveal(this.list.values.indexOf(item.index));
    byId("now").classList.toggle("playing", plays);
    const poster = thumbnailUrl(item);
    const file = item.clip ?? this.source.files?.[0];
    if (!file || (clockOf(this.source).isLive && !item.clip)) {
      const why = "No video was kept of this moment. --keep-clips keeps those with an alert.";
      this.player.rest(poster, plays && file && why);
    } else if (plays) {
      this.playerOffset = item.clip ? item.start - item.clip.start : 0;
      this.player.play(file, at - this.playerOffset, poster);
    } else {
      this.player.rest(poster, button("primary", () => this.choose(item, true, at), "Play"));
    }
  }

  #windowAt = (time) => this.windows[positionAt(this.windows, time)];

  /** The caption follows the video. A clip belongs to its one window. */
  #follow(time) {
    if (!this.windows.length) return;
    // A video may stop a little before the time that it was asked for.
    this.#select(this.current.clip ? this.current : this.#windowAt(time + 0.01), time);
  }

  /** A long alert has one clip for each of its windows. */
  #playNextClip() {
    const { clip, start, end } = this.current;
    const next = this.windows[positionAt(this.windows, start) + 1];
    if (clip && next?.clip && next.start <= end) this.choose(next, true, end);
  }

  #select(item, time) {
    this.tracks.moveTo(time);
    if (item.index === this.current?.index) return;
    this.current = item;
    byId("now-time").textContent = item.end === undefined ? "" : clockOf(this.source).span(item);
    byId("now-text").replaceChildren(...textElements(item));
    for (const row of byId("window-list").children) row.ariaCurrent = row.index === item.index;
  }

  async #show(source) {
    await this.#open(source);
    const match = this.matches?.find((index) => index >= source.first && index <= source.last);
    const [item] = await items.get([match ?? source.first]);
    if (source === this.source) await this.choose(item, false);
  }

  #open(source) {
    if (source === this.source) return this.#opened;
    this.source = source;
    this.player.stop();
    return (this.#opened = items.get(range(source.first, source.last + 1)).then((all) => {
      if (source !== this.source) return;
      this.windows = all.filter((item) => item.start !== undefined && item.end !== undefined);
      this.tracks.show(source, this.windows);
      this.panels.show(source);
      this.sourceList.reveal(this.sourceList.values.indexOf(source));
      for (const { firstChild } of byId("source-list").children) {
        firstChild.ariaCurrent = firstChild.source === source;
      }
      if (!this.matches) this.#listWindows();
    }));
  }

  #listWindows() {
    const { first, last, states } = this.source;
    const count = states.reduce((sum, [, each]) => sum + each, 0);
    byId("window-count").textContent = counted(count, this.windows.length ? "window" : "line");
    const position = this.current?.source === this.source.index ? this.current.index - first : 0;
    this.list.show(range(first, last + 1), position);
  }

  #listSources(sources) {
    const some = sources === this.sources ? "" : `${number(sources.length)} of `;
    byId("source-count").textContent = some + counted(this.sources.length, "source");
    this.sourceList.show(sources, Math.max(0, sources.indexOf(this.source)));
  }

  #showMatches(matches, lines) {
    this.matches = matches;
    this.tracks.showMatches(matches);
    byId("timeline").classList.toggle("searching", matches !== null);
    if (!matches) {
      this.#listSources(this.sources);
      return this.#listWindows();
    }
    let at = 0;
    const hasMatch = ({ first, last }) => {
      while (matches[at] < first) at++;
      return matches[at] <= last;
    };
    this.#listSources(this.sources.filter(hasMatch));
    const count = `${number(lines)} ${lines === 1 ? "match" : "matches"}`;
    byId("window-count").textContent = this.sources.length > 1 ? `${count} in all sources` : count;
    this.list.show(matches);
  }

  #sourceRow(source) {
    const made = sourceButton(source, () => {
      byId("sources").open = this.isWide.matches;
      this.#show(source);
    });
    return element("li", {}, Object.assign(made, { source, ariaCurrent: source === this.source }));
  }

  #row(item) {
    const source = this.sources[item.source];
    const poster = thumbnailUrl(item);
    const time = item.end === undefined ? "Show" : clockOf(source).span(item);
    const isNamed = this.matches && this.sources.length > 1;
    const row = element(
      "li",
      { className: stateClass(item.state), ariaCurrent: item.index === this.current?.index },
      poster ? element("img", { src: poster, alt: "" }) : element("span"),
      element(
        "div",
        {},
        button("time", null, time),
        isNamed && paragraph("muted", source.name ?? ""),
        ...textElements(item),
      ),
    );
    row.classList.toggle("has-alert", raisedIn(item).length > 0);
    row.index = item.index;
    // A drag that selects text also ends with a click.
    row.onclick = ({ target }) => {
      if (target.matches("button") || getSelection().isCollapsed) this.choose(item, true);
    };
    return row;
  }
}
