// Building elements. Children that are strings become text nodes, and are never parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Says something to a screen reader, and to nobody else. */
export function announce(text) {
  byId("announcer").textContent = text;
}

// Safari ends an IME composition before the keydown that confirms it. That keydown has code 229.
export const belongsToInputMethod = (event) => event.isComposing || event.keyCode === 229;
