// Finds out which file a refusal is about, and says what to do in the page's own words.

import { Conversation } from "../chat/conversation.js";
import { tokenize } from "../server/api.js";
import { Problem } from "../server/problems.js";
import { counted } from "../ui/format.js";

const TOO_LONG = "context_length_exceeded";
const REFUSALS = [TOO_LONG, "invalid_media", "invalid_request", "media_too_large", "unreadable"];
const LABELS = { num_frames: "Frames", start_s: "From", end_s: "To" };
const MAX_SUGGESTED = 4096;
// The suggested size leaves this share of the context for the answer.
const ANSWER_SHARE = 1 / 32;

// How each kind of file is made smaller.
const SIZES = {
  video: {
    unit: "frame",
    count: ({ attachment, options }) => attachment.report?.timestamps_s.length ?? options.num_frames,
    // Uniform sampling decodes nothing, and never gives fewer frames than another.
    limited: ({ sampling, ...options }, count) => ({ ...options, num_frames: count }),
    advice: (count) => `Set Frames to ${count} or fewer.`,
  },
  document: {
    unit: "page",
    count: ({ attachment }) => attachment.report?.pages.length,
    limited: (options, count) => ({ ...options, pages: firstPages(count) }),
    advice: (count) => `Choose fewer in Pages, such as ${firstPages(count)}.`,
  },
};

/** Resolves with a Problem for the user. `problem` is the one that sending or counting gave. */
export async function explain(problem, question, conversation, signal) {
  if (!REFUSALS.includes(problem.code)) return problem;
  const { code, status, message } = problem;
  const refused = await refusedFiles(problem, question, signal);
  const isAboutSize = ({ code }) => code === TOO_LONG || code === "media_too_large";
  if (isAboutSize(problem) && [...refused.values()].every(isAboutSize)) {
    const fitting = await whatFits(question, conversation, signal);
    if (fitting) return new Problem({ code, ...fitting });
  }

  const faulty = [...refused].filter(([, { code }]) => code !== TOO_LONG);
  if (faulty.length) {
    const faults = new Map(faulty.map(([file, refusal]) => [file, cardWords(refusal)]));
    const details = faulty.map(([file, refusal]) => `${file.name}: ${ownWords(refusal, file)}`);
    return new Problem({ ...faulty[0][1], message: details.join("\n"), faults });
  }
  const earlier = conversation.attachments().find((file) => isAbout(problem, file));
  if (earlier && code !== TOO_LONG) {
    const reason = code === "unreadable" ? "The server no longer has it." : ownWords(problem, earlier);
    const action = { label: "Continue without it", run: () => conversation.leaveOut(earlier) };
    return new Problem({ code, status, action, message: `${earlier.name}: ${reason}` });
  }
  if (code !== TOO_LONG) return new Problem({ code, status, message: ownWords({ message }) });
  const ways = [
    question.text && "shorten the text",
    question.media.some(({ attachment }) => attachment.kind !== "video") && "choose low detail",
    question.media.length && "remove a file",
    !conversation.isEmpty && "reset the chat",
  ].filter(Boolean);
  const listed = new Intl.ListFormat("en", { type: "disjunction" }).format(ways);
  return new Problem({ code, message: `To make it fit, ${listed}.` });
}

/** Counts each file alone, since the server reports only one error and names may be the same. */
async function refusedFiles(problem, question, signal) {
  const refused = new Map();
  for (const item of question.media.filter(({ attachment }) => !attachment.report)) {
    try {
      const { media } = await new Conversation().submit({ media: [item] }, tokenize, signal);
      // The options may have changed meanwhile.
      if (!signal.aborted) item.attachment.showReport(media[0]);
    } catch (error) {
      if (REFUSALS.includes(error.code)) refused.set(item.attachment, error);
    }
  }
  // Some damage is found only when the model reads the file.
  const named = question.media.find(({ attachment }) => isAbout(problem, attachment));
  if (named && !refused.size) refused.set(named.attachment, problem);
  return refused;
}

/** Asks the server how many frames or pages fit. Resolves with null if not even one does. */
async function whatFits(question, conversation, signal) {
  const tokens = ({ attachment }) => attachment.report?.tokens ?? Number.MAX_VALUE;
  const kindOf = ({ attachment, options }) => (options.num_frames ? "video" : attachment.kind);
  const reducible = question.media.filter((item) => kindOf(item) in SIZES);
  const [largest] = reducible.sort((one, other) => tokens(other) - tokens(one));
  if (!largest) return null;
  const size = SIZES[kindOf(largest)];
  const isOver = (item, count) => kindOf(item) === kindOf(largest) && !(size.count(item) <= count);

  const count = await largestThat(async (count) => {
    const limit = (item) => ({ ...item, options: size.limited(item.options, count) });
    const media = question.media.map((item) => (isOver(item, count) ? limit(item) : item));
    try {
      const cost = await conversation.submit({ ...question, media }, tokenize, signal);
      return cost.count < cost.max_model_len * (1 - ANSWER_SHARE);
    } catch (error) {
      if (REFUSALS.includes(error.code)) return false;
      throw error;
    }
  }).catch(() => 0);
  const over = question.media.filter((item) => isOver(item, count));
  if (!count || !over.length) return null;
  const room = `There is room for ${counted(count, size.unit)}`;
  const of = over.length > 1 ? "each marked file" : over[0].attachment.name;
  return {
    message: `${room} of ${of}. ${size.advice(count)}`,
    faults: new Map(over.map(({ attachment }) => [attachment, `${room}.`])),
  };
}

/** Doubles and then halves its step, so that no request is much larger than the context. */
async function largestThat(fits) {
  let [low, high] = [0, 1];
  while (high <= MAX_SUGGESTED && (await fits(high))) [low, high] = [high, 2 * high];
  while (high - low > 1) {
    const middle = Math.floor((low + high) / 2);
    if (await fits(middle)) low = middle;
    else high = middle;
  }
  return low;
}

function firstPages(count) {
  return count > 1 ? `1-${count}` : "1";
}

function isAbout({ code, message }, { name, upload }) {
  if (code === "unreadable") return upload.failure?.code === code;
  return message.startsWith(`${name}: `) || message.startsWith(`${name}, page `);
}

function cardWords(refusal) {
  if (refusal.code === "unreadable") return "Remove it, and attach it again.";
  if (refusal.code === "invalid_media") return "This file cannot be read. Remove it.";
  if (refusal.code === "media_too_large") return "This file is too large. Remove it.";
  return "Change its options, or remove it.";
}

/** The server's message, with the page's labels, and without advice that only the API can follow. */
function ownWords({ code, message }, file) {
  if (code === "unreadable") return "It can no longer be read.";
  const rest = file && message.startsWith(file.name) ? message.slice(file.name.length) : message;
  const labelled = rest
    .replace(/^[:,] /, "")
    .replace(/^pages\b/, "Pages")
    .replace("with pages", "in Pages")
    .replace(/\b(num_frames|start_s|end_s)\b/g, (name) => LABELS[name]);
  const sentences = labelled.split(/(?<=\.) /);
  return sentences.filter((each, at) => !at || !/[a-z]_[a-z]|gRPC/.test(each)).join(" ");
}
