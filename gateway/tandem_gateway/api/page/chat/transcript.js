// The list of turns, which follows a growing answer unless the reader has scrolled up.

import { byId } from "../ui/dom.js";

const NEAR_END_PX = 24;
const scroller = byId("scroller");
const turns = byId("turns");
let following = true;
let lastTop = 0;

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});

const sizes = new ResizeObserver(() => {
  if (following) scroller.scrollTop = scroller.scrollHeight;
});
sizes.observe(turns);
sizes.observe(scroller);

export function showTurn(turn) {
  following = true;
  turns.append(turn.root);
}

/** Shows `nodes` in place of the turns, and returns those. */
export function replaceTurns(nodes) {
  const replaced = [...turns.children];
  following = true;
  turns.replaceChildren(...nodes);
  return replaced;
}
