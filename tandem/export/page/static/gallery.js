// The page of a job without windows: a card for each row, and a viewer for one row.

import { button, byId, element, isTaken } from "./dom.js";
import { cellElements, paragraph, stateClass, textElements } from "./entry.js";
import { counted, dotted, number, offset } from "./format.js";
import { Pager } from "./pager.js";
import { Player, kindOf } from "./player.js";
import { setUpSearch } from "./search.js";
import { items, range, thumbnailUrl } from "./store.js";

const CARDS_PER_PAGE = 24;
const FILES_PER_CARD = 4;

const nameOf = ({ files = [] }) => files.map(({ name }) => name).join(" + ") || "No file";

function titleOf(item) {
  const hasTimes = item.start !== undefined || item.end !== undefined;
  const end = item.end === undefined ? "end" : offset(item.end);
  return dotted(nameOf(item), hasTimes && `${offset(item.start ?? 0)} – ${end}`);
}

/** A file without a thumbnail shows itself, if it is beside the page. */
function pictureOf(item, file, at) {
  const thumbnail = thumbnailUrl(item, at);
  if (thumbnail) return element("img", { src: thumbnail, alt: "" });
  const none = element("span", { className: "muted" }, "No thumbnail");
  const kind = kindOf(file.name);
  if (!file.link || kind === "pdf") return none;
  const made =
    kind === "img"
      ? element("img", { loading: "lazy", alt: "", src: file.link })
      : element("video", { preload: "metadata", src: `${file.link}#t=${item.start ?? 0.001}` });
  made.onerror = () => made.replaceWith(none);
  return made;
}

export class Gallery {
  players = [];
  position = 0; // Of the viewer's row, among those that match.

  start() {
    const navs = [byId("row-pages-top"), byId("row-pages")];
    this.pager = new Pager(byId("cards"), navs, CARDS_PER_PAGE, async (indexes) =>
      (await items.get(indexes)).map((item) => this.#card(item)),
    );
    byId("gallery").hidden = false;
    const viewer = byId("viewer");
    byId("viewer-previous").onclick = () => this.#view(this.position - 1);
    byId("viewer-next").onclick = () => this.#view(this.position + 1);
    byId("viewer-close").onclick = () => viewer.close();
    viewer.onclose = () => {
      this.#stop();
      byId("cards").children[this.position % CARDS_PER_PAGE]?.firstChild.focus();
    };
    addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step || isTaken(event)) return;
      if (viewer.open) this.#view(this.position + step);
      else this.pager.go(this.pager.page + step);
    });
    setUpSearch({ status: byId("row-count"), onFound: (matches) => this.#list(matches) });
    return this.#list(null);
  }

  #list(matches) {
    const some = matches ? `${number(matches.length)} of ` : "";
    byId("row-count").textContent = some + counted(items.count, "row");
    return this.pager.show(matches ?? range(0, items.count));
  }

  #card(item) {
    const shown = (item.files ?? []).slice(0, FILES_PER_CARD);
    const view = () => this.#view(this.pager.values.indexOf(item.index));
    const pictures = button("pictures", view, ...shown.map((f, at) => pictureOf(item, f, at)));
    pictures.ariaLabel = `View ${nameOf(item)}`;
    const text = [paragraph("name", titleOf(item)), ...textElements(item)];
    const body = element("div", {}, ...text, ...cellElements(item.cells));
    return element("li", { className: `panel ${stateClass(item.state)}` }, pictures, body);
  }

  #stop() {
    for (const player of this.players.splice(0)) player.stop();
  }

  async #view(position) {
    if (position < 0 || position >= this.pager.values.length) return;
    this.position = position;
    const [item] = await items.get([this.pager.values[position]]);
    if (position !== this.position) return;
    this.#stop();
    for (const [at, file] of (item.files ?? []).entries()) {
      this.players.push(new Player());
      this.players[at].play(file, item.start ?? 0, thumbnailUrl(item, at));
    }
    byId("viewer-name").textContent = titleOf(item);
    byId("viewer-files").replaceChildren(...this.players.map(({ root }) => root));
    byId("viewer-text").replaceChildren(...textElements(item), ...cellElements(item.cells));
    byId("viewer-previous").ariaDisabled = position === 0;
    byId("viewer-next").ariaDisabled = position === this.pager.values.length - 1;
    if (!byId("viewer").open) byId("viewer").showModal();
    this.pager.reveal(position);
  }
}
