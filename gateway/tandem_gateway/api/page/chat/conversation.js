// The history of the chat, and the `messages` of each request.
//
// A question is {text, media: [{attachment, options}]}. Its options are a copy made when it was
// written. It is then the same in every later request, and hits the server's prefix cache.

export class Conversation {
  #turns = [];

  add(question, answer) {
    this.#turns.push({ question, answer });
  }

  clear() {
    for (const { attachment } of this.#media()) attachment.discard();
    this.#turns = [];
  }

  retryFailedUploads(question) {
    for (const { attachment } of this.#media(question)) attachment.upload.retryIfFailed();
  }

  /** Calls `request(messages, signal)` with the history and `question`, renewing expired files. */
  async submit(question, request, signal) {
    const uploads = this.#media(question).map(({ attachment }) => attachment.upload);
    const renewed = new Set();
    for (;;) {
      const withId = async (upload) => [upload, await upload.id(signal)];
      const ids = new Map(await Promise.all(uploads.map(withId)));
      try {
        return await request(this.#messages(question, ids), signal);
      } catch (error) {
        if (error.code !== "file_not_found") throw error;
        const lost = uploads.find((upload) => error.message.includes(ids.get(upload)));
        if (!lost || renewed.has(lost)) throw error;
        lost.expire(ids.get(lost));
        renewed.add(lost);
      }
    }
  }

  #media(next = { media: [] }) {
    return [...this.#turns.flatMap(({ question }) => question.media), ...next.media];
  }

  #messages(next, ids) {
    const earlier = this.#turns.flatMap(({ question, answer }) => [
      userMessage(question, ids),
      { role: "assistant", content: answer },
    ]);
    return [...earlier, userMessage(next, ids)];
  }
}

/** Pairs a question's attachments with their entries in `media`, which covers the whole history. */
export function ownReports(question, media) {
  const own = media.slice(media.length - question.media.length);
  return question.media.map(({ attachment }, index) => [attachment, own[index]]);
}

function userMessage({ text, media }, ids) {
  const content = media.map(({ attachment, options }) => ({
    type: "file",
    file: { file_id: ids.get(attachment.upload), ...options },
  }));
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}
