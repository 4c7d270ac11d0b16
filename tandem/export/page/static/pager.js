// Shows a long list one page at a time.

import { button, element } from "./dom.js";
import { number } from "./format.js";

export class Pager {
  values = [];
  page = 0;
  #drawn = 0;

  /** `draw` takes a page's values and gives its elements. It may be async. */
  constructor(list, navs, size, draw) {
    Object.assign(this, { list, size, draw });
    this.controls = navs.map((nav) => this.#controlsIn(nav));
  }

  show(values, position = 0) {
    this.values = values;
    return this.turnTo(Math.floor(position / this.size));
  }

  async reveal(position) {
    const page = Math.floor(position / this.size);
    if (position >= 0 && page !== this.page) await this.turnTo(page);
  }

  async turnTo(wanted) {
    const pages = Math.max(1, Math.ceil(this.values.length / this.size));
    this.page = Math.max(0, Math.min(pages - 1, wanted));
    for (const { nav, previous, next, field, total } of this.controls) {
      nav.hidden = pages === 1;
      // A disabled button would lose the keyboard's focus.
      previous.ariaDisabled = this.page === 0;
      next.ariaDisabled = this.page === pages - 1;
      Object.assign(field, { value: this.page + 1, max: pages });
      total.textContent = `of ${number(pages)}`;
    }
    const mine = ++this.#drawn;
    const start = this.page * this.size;
    const children = await this.draw(this.values.slice(start, start + this.size));
    if (mine === this.#drawn) this.list.replaceChildren(...children);
  }

  async go(page) {
    await this.turnTo(page);
    if (this.list.getBoundingClientRect().top < 0) this.list.parentElement.scrollIntoView();
    this.list.scrollTop = 0;
  }

  #controlsIn(nav) {
    const previous = button("", () => this.go(this.page - 1), "‹");
    const next = button("", () => this.go(this.page + 1), "›");
    previous.ariaLabel = "Previous page";
    next.ariaLabel = "Next page";
    const field = element("input", { type: "number", min: 1, ariaLabel: "Page" });
    field.onchange = () => this.go(Math.floor(field.valueAsNumber || 1) - 1);
    const total = element("span", { className: "muted" });
    nav.append(previous, field, total, next);
    return { nav, previous, next, field, total };
  }
}
