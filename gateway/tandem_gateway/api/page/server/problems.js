// Errors, and the headline that the user sees for each.

const HEADLINES = {
  context_length_exceeded: "This is more than the model can read at once.",
  invalid_media: "A file cannot be read.",
  media_too_large: "A file is too large for this server.",
  file_not_found: "The server keeps losing a file. Try again.",
  unreachable: "The server cannot be reached. Check that it is running, and try again.",
  unreadable: "A file was moved or changed on this device.",
  cut: "The connection was lost.",
  400: "The server cannot take this message.",
  401: "This server needs an API key. You will be asked for it when you send.",
  413: "This is too large for the server.",
  429: "The server is busy. Try again in a moment.",
  502: "The server is not ready. Try again in a moment.",
  503: "The server is not ready. Try again in a moment.",
  504: "The server took too long. Try again.",
};

/**
 * `message` has the details. `faults` maps attachments to the words for their cards.
 * `action` is the label and the handler of a button that solves the problem.
 */
export class Problem extends Error {
  constructor({ code, message = "", status, faults = new Map(), action = null }) {
    super(message);
    Object.assign(this, { code, status, faults, action });
  }

  static async fromResponse(response) {
    // An error from a proxy may not be JSON.
    const body = await response.json().catch(() => null);
    const { status } = response;
    // The server's message is about HTTP headers.
    if (status === 401) return new Problem({ status });
    return new Problem({ message: `HTTP status ${status}.`, ...body?.error, status });
  }
}

export const isOutage = ({ code, status }) =>
  code === "unreachable" || code === "cut" || [502, 503, 504].includes(status);

export function headline({ code, status }) {
  return HEADLINES[code] ?? HEADLINES[status] ?? "Something went wrong.";
}
