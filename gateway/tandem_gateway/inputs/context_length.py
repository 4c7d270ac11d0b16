"""Refuses a prompt and an answer that do not fit in the context. Nothing is ever truncated."""

from collections.abc import Callable, Iterator, Sequence

from tandem_core.errors import ContextLengthExceeded
from tandem_core.v1.gateway_pb2 import Completion, Resumption
from tandem_core.v1.sampling_pb2 import Sampling

_MAX_ITEMS_IN_MESSAGE = 16
# A few tokens have over 100 characters, but real text has about 4 for each. The tokenizer needs
# over 100 bytes of memory for each character.
_MAX_CHARACTERS_PER_TOKEN = 16
_ALWAYS_TOKENISED = 1_000_000
# A cut between two slices can add a few tokens, so a count by slices is a little too high.
_SLICE_CHARACTERS, _SLICING_ERROR = 50_000, 1.01


def characters_in(completion: Completion) -> int:
    return sum(map(len, _texts_in(completion)))


def _texts_in(completion: Completion) -> Iterator[str]:
    for turn in completion.messages:
        yield turn.reasoning_content
        yield from (part.text for part in turn.parts)
        for call in turn.tool_calls:
            yield from (call.name, call.arguments)
    for tool in completion.tools:
        yield from (tool.name, tool.description, tool.parameters)
    yield completion.chat_template_kwargs


def check_characters(characters: int, longest_token: int, limit: int) -> None:
    """A quick check before tokenizing. Refuses text with too many characters to fit."""
    if characters > limit * longest_token:
        raise ContextLengthExceeded(
            f"The text has {characters} characters, at least {characters // longest_token} tokens, "
            f"but the context holds {limit}. Shorten it.",
            param="messages",
        )

    if characters > (most := max(_ALWAYS_TOKENISED, _MAX_CHARACTERS_PER_TOKEN * limit)):
        raise ContextLengthExceeded(
            f"The text has {characters:,} characters, over the limit of {most:,} for a context of "
            f"{limit:,} tokens. Shorten it.",
            param="messages",
        )


def may_have_too_many_tokens(characters: int) -> bool:
    """A character has at most four bytes, and a token has at least one."""
    return 4 * characters > _ALWAYS_TOKENISED


def check_tokens(completion: Completion, encode: Callable[[str], list[int]], limit: int) -> None:
    """Counts a long text slice by slice. All at once, millions of tokens would take gigabytes."""
    text, tokens = "".join(_texts_in(completion)), 0
    most = max(_ALWAYS_TOKENISED, limit)
    if len(text.encode()) <= most:
        return
    for at in range(0, len(text), _SLICE_CHARACTERS):
        tokens += len(encode(text[at : at + _SLICE_CHARACTERS]))
        if tokens > _SLICING_ERROR * most:
            raise ContextLengthExceeded(
                f"The text has over {most:,} tokens, but the context holds {limit:,}. Shorten it.",
                param="messages",
            )


def check_resumption(resume: Resumption, max_tokens: int) -> None:
    longest = max((len(answer.token_ids) for answer in resume.answers), default=0)
    if longest > max_tokens:
        raise ContextLengthExceeded(
            f"resume has an answer of {longest} tokens, but there is room for only {max_tokens}.",
            param="resume",
        )


def resolve_max_tokens(
    text_tokens: int, media_tokens: Sequence[int], sampling: Sampling, limit: int
) -> int:
    """Returns max_tokens. If the request does not set it, it is the rest of the context."""
    prompt = text_tokens + sum(media_tokens)
    room = limit - prompt
    name = "max_tokens" if sampling.HasField("max_tokens") else "min_tokens"
    asked = sampling.max_tokens or sampling.min_tokens
    if max(asked, 1) <= room:
        return sampling.max_tokens or room

    breakdown = f"{text_tokens} of text"
    remedies = [f"lower {name} to {room}"] if room > 0 else []
    remedies.append("shorten the text")
    if media_tokens:
        counts = " + ".join(map(str, media_tokens[:_MAX_ITEMS_IN_MESSAGE]))
        if len(media_tokens) > _MAX_ITEMS_IN_MESSAGE:
            counts += " + ..."
        breakdown += f", and {counts} of media"
        remedies.append("make the media smaller (max_media_tokens, detail, num_frames, pages)")
    answer = f"{name} is {asked}" if asked else "an answer needs at least 1"
    raise ContextLengthExceeded(
        f"The prompt has {prompt} tokens ({breakdown}) and {answer}. That is "
        f"{prompt + max(asked, 1)} in all, but the context holds {limit} (--max-model-len). "
        f"To fit, {', or '.join(remedies)}.",
        param=name if room > 0 else "messages",
    )
