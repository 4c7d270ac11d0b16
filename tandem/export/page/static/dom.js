// Building elements. Children that are strings become text nodes, and are never parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick }, ...children);

/** Whether a key is meant for a field, a video or the browser, and so is no shortcut. */
export const isTaken = (event) =>
  event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, video");
