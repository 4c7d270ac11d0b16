// Numbers as people read them.

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function elapsed(seconds) {
  if (seconds < 0.001) return "<1 ms";
  return seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

/** An entry of a response's `media`. */
export function mediaSummary({ kind, width, height, timestamps_s, tokens, pages, page_count }) {
  const frames = kind === "video" ? `${counted(timestamps_s.length, "frame")} at ` : "";
  const share = pages?.length < page_count ? `${number(pages.length)} of ` : "";
  const paging = page_count ? `${share}${counted(page_count, "page")} · ` : "";
  return `${paging}${frames}${width}×${height} · ${counted(tokens, "token")}`;
}
