// A file as the browser shows it. The server reads many more formats than a browser does.

import { element } from "../ui/dom.js";

export class Preview {
  root = element("div", { className: "preview" });
  #url;
  #image;
  #video;

  constructor(file) {
    this.#url = URL.createObjectURL(file);
    this.#image = element("img", { alt: file.name, draggable: false });
    this.#video = element("video", { ariaLabel: file.name, preload: "metadata", muted: true });
    this.#video.playsInline = true;
    const showNothing = () => this.root.replaceChildren(element("span", {}, "No preview"));
    this.#video.onerror = showNothing;
    this.#video.onloadedmetadata = () => {
      // The browser may support the audio codec but not the video codec.
      if (!this.#video.videoWidth) showNothing();
    };
    this.#image.onerror = () => this.#show(this.#video);
    if (file.type === "application/pdf") this.#linkToViewer(file.name);
    else this.#show(file.type.startsWith("video/") ? this.#video : this.#image);
  }

  get canSeek() {
    return this.root.contains(this.#video);
  }

  moveTo(parent, { playable }) {
    this.#video.controls = playable;
    parent.prepend(this.root);
  }

  seek(seconds) {
    this.#video.pause();
    // Timestamps are rounded. One that was rounded down would show the previous frame.
    this.#video.currentTime = seconds + 0.001;
    this.root.scrollIntoView({ block: "nearest" });
  }

  discard() {
    // An element that is still loading would log an error for the revoked URL.
    this.#image.removeAttribute("src");
    this.#video.removeAttribute("src");
    this.#video.load();
    URL.revokeObjectURL(this.#url);
  }

  /** Phones cannot show a PDF inside a page, so it opens in a tab of its own. */
  #linkToViewer(name) {
    const link = { href: this.#url, target: "_blank", ariaLabel: `Open ${name}` };
    this.root.replaceChildren(element("a", link, "Open PDF"));
  }

  #show(media) {
    media.src = this.#url;
    this.root.replaceChildren(media);
  }
}
