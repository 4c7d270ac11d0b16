// An answer's text, rendered as Markdown while it grows.
//
// The gateway renders it, and escapes HTML, links and images. If it cannot, the text is shown plain.

import { renderMarkdown } from "../server/api.js";
import { copyButton } from "../ui/copy.js";
import { element } from "../ui/dom.js";

// More text can change only the last blocks. For example, a paragraph "2" joins a list as "2.".
const OPEN_BLOCKS = 2;
const MIN_PAUSE_MS = 100;
// A long block is rendered less often, so that the gateway spends little of its time on it.
const PAUSE_PER_RENDER_TIME = 4;
const MAX_WAIT_MS = 1000;

export class Answer {
  root = element("div", { className: "answer" });
  text = "";
  #closedLines = 0;
  // The blocks after those lines, as {html, node}.
  #open = [];
  #isStale = false;

  append(text) {
    this.text += text;
    if (text) this.render();
  }

  async render() {
    this.#isStale = true;
    if (this.root.ariaBusy === "true") return;
    this.root.ariaBusy = "true";
    while (this.#isStale) {
      this.#isStale = false;
      const startedAt = performance.now();
      await this.#renderOpenBlocks();
      const pause = Math.max(MIN_PAUSE_MS, PAUSE_PER_RENDER_TIME * (performance.now() - startedAt));
      await new Promise((resolve) => setTimeout(resolve, Math.min(pause, MAX_WAIT_MS)));
    }
    this.root.ariaBusy = "false";
  }

  async #renderOpenBlocks() {
    const late = setTimeout(() => this.#showPlain(), MAX_WAIT_MS);
    const blocks = await renderMarkdown(this.#openText()).catch(() => null);
    clearTimeout(late);
    if (!blocks) return this.#showPlain();
    // An unchanged block keeps its node, and so the reader's selection.
    const reuse = (html, at) => (this.#open[at]?.html === html ? this.#open[at].node : null);
    this.#show(blocks.map(({ html }, at) => ({ html, node: reuse(html, at) ?? nodeOf(html) })));
    this.#open = this.#open.slice(-OPEN_BLOCKS);
    if (blocks.length > OPEN_BLOCKS) this.#closedLines += blocks.at(-OPEN_BLOCKS).line;
  }

  #openText() {
    const lines = this.text.split(/\r\n?|\n/);
    return lines.slice(this.#closedLines).join("\n");
  }

  #showPlain() {
    this.#show([{ node: element("p", { className: "plain", dir: "auto" }, this.#openText()) }]);
  }

  #show(blocks) {
    for (const [at, { node }] of blocks.entries()) {
      const old = this.#open[at]?.node;
      if (!old) this.root.append(node);
      else if (old !== node) old.replaceWith(node);
    }
    for (const { node } of this.#open.slice(blocks.length)) node.remove();
    this.#open = blocks;
  }
}

function nodeOf(html) {
  const block = element("div", { innerHTML: html, dir: "auto" });
  for (const code of block.querySelectorAll("pre")) {
    const frame = element("div", { className: "code", dir: "ltr" });
    code.replaceWith(frame);
    const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
    frame.append(copy, code);
  }
  return block;
}
