// The page's data. Long lists are in chunks, and only a few chunks are decoded at a time.

import { byId } from "./dom.js";

const CACHED_CHUNKS = 16;
const CHUNKS_AHEAD = 8;

async function readData(id) {
  const { type, textContent } = byId(id);
  if (type === "application/json") return JSON.parse(textContent);
  const text = atob(textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

export const job = await readData("job");

class StoredList {
  #chunks = new Map();

  constructor(name) {
    this.name = name;
    this.count = job.counts[name];
  }

  async get(indexes) {
    const found = [];
    let chunk = [];
    for (const index of indexes) {
      if (!chunk[index - chunk[0]?.index]) {
        chunk = await this.#chunk(Math.floor(index / job.chunkItems));
      }
      found.push(chunk[index % job.chunkItems]);
    }
    return found;
  }

  async *chunks() {
    const count = Math.ceil(this.count / job.chunkItems);
    for (let at = 0; at < count; at++) {
      // Decompression is asynchronous, so it is started early.
      for (const next of range(at, Math.min(count, at + CHUNKS_AHEAD))) this.#chunk(next);
      yield this.#chunk(at);
    }
  }

  #chunk(at) {
    if (!this.#chunks.has(at)) {
      const first = at * job.chunkItems;
      const withIndex = (item, index) => Object.assign(item, { index: first + index });
      const decoded = readData(`${this.name}-${at}`).then((chunk) => chunk.map(withIndex));
      const [oldest] = this.#chunks.keys();
      if (this.#chunks.size === CACHED_CHUNKS) this.#chunks.delete(oldest);
      this.#chunks.set(at, decoded);
    }
    return this.#chunks.get(at);
  }
}

export const items = new StoredList("items");
export const storedSources = new StoredList("sources");
export const range = (start, end) => Array.from({ length: end - start }, (_, at) => start + at);

// A still window looks like the last one that was answered.
const thumbnailOf = ({ index, answered }, file) =>
  byId(`thumbnail-${index}-${file}`) ?? byId(`thumbnail-${answered}-${file}`);

export const hasThumbnail = (item) => thumbnailOf(item, 0) !== null;

export function thumbnailUrl(item, file = 0) {
  const stored = thumbnailOf(item, file);
  return stored ? `data:image/jpeg;base64,${stored.textContent}` : "";
}
