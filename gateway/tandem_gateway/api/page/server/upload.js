// A file's copy on the server: sent once, sent again if it expires, and deleted after use.

import { deleteFile, uploadFile } from "./api.js";

// A browser cannot read a file again after it is renamed or changed, so small files are copied.
const MAX_COPIED_BYTES = 64 << 20;
const held = new Set();

// If the browser restores the page from its history, the files are uploaded again when needed.
addEventListener("pagehide", () => held.forEach((upload) => upload.release()));

export class Upload {
  /** From 0 to 1, or null when nothing is being sent. */
  progress = null;
  failure = null;
  #name;
  #file;
  #onChange;
  #transfer = null;
  #storedId = null;
  #discarded = new AbortController();

  constructor(file, onChange) {
    this.#name = file.name;
    this.#file = file.size > MAX_COPIED_BYTES ? file : copyOf(file).catch(() => file);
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

  /** Ends the upload and deletes the server's copy. The file is sent again if it is needed. */
  discard() {
    this.#discarded.abort();
    this.#discarded = new AbortController();
    this.release();
    this.#transfer = null;
  }

  #forget() {
    this.#storedId = this.#transfer = null;
    held.delete(this);
  }

  async #send() {
    const { signal } = this.#discarded;
    const report = (share) => signal.aborted || this.#report(share);
    this.failure = null;
    report(0);
    try {
      const id = await uploadFile(await this.#file, signal, report);
      if (signal.aborted) deleteFile(id);
      signal.throwIfAborted();
      held.add(this);
      return (this.#storedId = id);
    } catch (error) {
      if (signal.aborted) throw error;
      if (!error.message.startsWith(this.#name)) {
        error.message = `${this.#name} was not uploaded. ${error.message}`.trim();
      }
      this.failure = error;
      throw error;
    } finally {
      report(null);
    }
  }

  #report(progress) {
    this.progress = progress;
    this.#onChange();
  }
}

async function copyOf(file) {
  return new File([await file.arrayBuffer()], file.name, { type: file.type });
}
