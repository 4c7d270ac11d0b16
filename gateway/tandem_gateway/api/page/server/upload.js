// A file's copy on the server: sent once, sent again if it expires, and deleted after use.

import { deleteFile, uploadFile } from "./api.js";

const held = new Set();

// If the browser restores the page from its history, the files are uploaded again when needed.
addEventListener("pagehide", () => held.forEach((upload) => upload.release()));

export class Upload {
  /** From 0 to 1, or null when nothing is being sent. */
  progress = null;
  failure = null;
  #file;
  #onChange;
  #transfer = null;
  #storedId = null;
  #discarded = new AbortController();

  constructor(file, onChange) {
    this.#file = file;
    this.#onChange = onChange;
  }

  start() {
    if (this.#transfer) return;
    this.#transfer = this.#send();
    // Avoids an unhandled rejection if nothing awaits it. `failure` keeps the error.
    this.#transfer.catch(() => {});
  }

  /** Resolves with the file's id. `signal` ends the wait, but not the upload. */
  id(signal) {
    this.start();
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.addEventListener("abort", () => reject(signal.reason));
      this.#transfer.then(resolve, reject);
    });
  }

  /** Only this retries a failed upload. Otherwise each token count would send the file again. */
  retryIfFailed() {
    if (!this.failure) return;
    this.#transfer = null;
    this.start();
  }

  /** Does nothing if another request has already found `id` expired. */
  expire(id) {
    if (id === this.#storedId) this.#forget();
  }

  release() {
    if (!this.#storedId) return;
    deleteFile(this.#storedId);
    this.#forget();
  }

  discard() {
    this.#discarded.abort();
    this.release();
  }

  #forget() {
    this.#storedId = this.#transfer = null;
    held.delete(this);
  }

  async #send() {
    const { signal } = this.#discarded;
    this.failure = null;
    this.#report(0);
    try {
      this.#storedId = await uploadFile(this.#file, signal, (share) => this.#report(share));
      held.add(this);
      if (signal.aborted) this.release();
      signal.throwIfAborted();
      return this.#storedId;
    } catch (error) {
      const { name } = this.#file;
      if (!signal.aborted && !error.message.startsWith(name)) {
        error.message = `${name} was not uploaded. ${error.message}`;
      }
      this.failure = error;
      throw error;
    } finally {
      this.#report(null);
    }
  }

  #report(progress) {
    this.progress = progress;
    this.#onChange();
  }
}
