// Errors, and the headline that the user sees for each.

const HEADLINES = {
  context_length_exceeded: "This is more than the model can read at once.",
  invalid_media: "A file cannot be read as a picture or a video.",
  media_too_large: "A file is too large for this server.",
  file_not_found: "The server keeps losing a file. Try again.",
  unreachable: "The server cannot be reached. Check that it is running, and try again.",
  cut: "The connection was lost.",
  400: "The server cannot take this message.",
  401: "This server needs an API key. Send a message to enter one.",
  413: "This is too large for the server.",
  429: "The server is busy. Try again in a moment.",
  502: "The server is not ready. Try again in a moment.",
  503: "The server is not ready. Try again in a moment.",
  504: "The server took too long. Try again.",
};

/** `message` is the server's error message, which has the details. */
export class Problem extends Error {
  constructor({ code, message = "", status }) {
    super(message);
    this.code = code;
    this.status = status;
  }

  static async fromResponse(response) {
    // An error from a proxy may not be JSON.
    const body = await response.json().catch(() => null);
    const { status } = response;
    return new Problem({ message: `HTTP status ${status}.`, ...body?.error, status });
  }
}

export function headline({ code, status }) {
  return HEADLINES[code] ?? HEADLINES[status] ?? "Something went wrong.";
}
