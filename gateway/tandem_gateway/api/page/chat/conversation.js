// The history of the chat, and the `messages` of each request.
//
// A question is {text, media: [{attachment, options}]}. Its options are a copy made when it was
// written. It is then the same in every later request, and hits the server's prefix cache.

export class Conversation {
  #turns = [];

  add(question, answer) {
    this.#turns.push({ question, answer });
  }

  get isEmpty() {
    return this.#turns.length === 0;
  }

  /** Puts `turns` in place of the history, and returns that. */
  replace(turns) {
    const replaced = this.#turns;
    this.#turns = turns;
    return replaced;
  }

  /** Those of the history, and then those of `next`. */
  attachments(next = { media: [] }) {
    const media = [...this.#turns.flatMap(({ question }) => question.media), ...next.media];
    return media.map(({ attachment }) => attachment);
  }

  /** Takes a file out of the history. */
  leaveOut(attachment) {
    for (const { question } of this.#turns) {
      question.media = question.media.filter((each) => each.attachment !== attachment);
      if (!question.media.length) question.text ||= attachment.name;
    }
    attachment.upload.discard();
  }

  retryFailedUploads(question) {
    for (const { upload } of this.attachments(question)) upload.retryIfFailed();
  }

  /** Calls `request(messages, signal)` with the history and `question`, renewing expired files. */
  async submit(question, request, signal) {
    const uploads = this.attachments(question).map(({ upload }) => upload);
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
