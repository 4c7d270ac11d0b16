// Shows one file: from its place beside the page, or else from a copy that the user picks.

import { button, element } from "./dom.js";

const IMAGE = /\.(jpe?g|jfif|a?png|webp|avif|hei[cf]|tiff?|bmp|gif)$/i;
const picked = new Map(); // Object URLs, by the file's name in the job.

export const kindOf = (name) => (IMAGE.test(name) ? "img" : /\.pdf$/i.test(name) ? "pdf" : "video");

export class Player {
  root = element("div", { className: "player" });
  #media = null;
  #wanted = null;

  constructor(onTime = () => {}, onEnd = null) {
    Object.assign(this, { onTime, onEnd });
  }

  /** Shows a thumbnail in place of the file, with a message or with controls under it. */
  rest(poster, ...children) {
    this.stop();
    this.root.replaceChildren(
      ...(poster ? [element("img", { src: poster, alt: "" })] : []),
      element("div", { className: "message", role: "status" }, ...children),
    );
  }

  stop() {
    if (this.#media?.localName === "video") {
      this.#media.removeAttribute("src");
      this.#media.load();
    }
    this.#media = null;
  }

  play(file, at, poster) {
    const url = picked.get(file.name)?.url ?? file.link;
    const kind = picked.get(file.name)?.kind ?? kindOf(file.name);
    this.#wanted = { file, at, poster };
    if (kind === "pdf") {
      const open = url && element("a", { href: url, target: "_blank" }, "Open the PDF");
      return this.rest(poster, open || "The PDF is not beside this page.");
    }
    if (!url) return this.#offerPicker("is not beside this page.");
    if (this.#media?.getAttribute("src") === url) return this.#seek();
    this.stop();
    const media = (this.#media = element(kind, { src: url }));
    const fail = () => {
      if (media !== this.#media) return;
      const cause = picked.has(file.name) ? "" : "is not where this page expects it, or it ";
      this.#offerPicker(`${cause}is in a format that this browser cannot play.`);
    };
    media.onerror = fail;
    if (kind === "img") media.alt = file.name;
    else {
      Object.assign(media, { controls: true, playsInline: true, onended: this.onEnd });
      // A browser that lacks the video's codec may still play its sound.
      media.onloadedmetadata = () => (media.videoWidth ? this.#seek() : fail());
      media.ontimeupdate = () => {
        if (media === this.#media && media.readyState) this.onTime(media.currentTime);
      };
    }
    this.root.replaceChildren(media);
  }

  #seek() {
    const [video, { at }] = [this.#media, this.#wanted];
    if (!video?.readyState) return;
    if (at > video.duration) return this.#offerPicker("ends before this moment.");
    video.currentTime = at;
    video.play().catch(() => {}); // If autoplay is refused, the controls still work.
  }

  #offerPicker(problem) {
    const { file, at, poster } = this.#wanted;
    const input = element("input", { type: "file", hidden: true });
    input.onchange = () => {
      const [chosen] = input.files;
      if (!chosen) return;
      URL.revokeObjectURL(picked.get(file.name)?.url);
      // A picked file is never opened as a document, which could run scripts.
      const kind = kindOf(chosen.name) === "img" ? "img" : "video";
      picked.set(file.name, { url: URL.createObjectURL(chosen), kind });
      this.play(file, at, poster);
    };
    const text = element("p", {}, element("bdi", {}, file.name), ` ${problem}`);
    this.rest(poster, text, button("", () => input.click(), "Choose the file"), input);
  }
}
