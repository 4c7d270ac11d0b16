"""Whether a prompt and its answer fit the context. Nothing is ever cut to make them."""

from collections.abc import Sequence

from tandem_core.errors import ContextLengthExceeded
from tandem_core.v1.gateway_pb2 import Completion, Resumption
from tandem_core.v1.sampling_pb2 import Sampling

_LISTED_ITEMS = 16


def refuse_hopeless_text(completion: Completion, longest_token: int, limit: int) -> None:
    """Spares the tokenizer megabytes that cannot fit however well they compress."""
    characters = sum(len(part.text) for turn in completion.messages for part in turn.parts)
    characters += sum(len(turn.reasoning_content) for turn in completion.messages)
    characters += len(completion.chat_template_kwargs)
    if characters > limit * longest_token:
        raise ContextLengthExceeded(
            f"The text has {characters} characters, at least {characters // longest_token} tokens, "
            f"but the context holds {limit}. Shorten it.",
            param="messages",
        )


def check_resumption(resume: Resumption, sampling: Sampling) -> None:
    if (longest := max((len(each.token_ids) for each in resume.answers), default=0)) > (
        sampling.max_tokens
    ):
        raise ContextLengthExceeded(
            f"resume has an answer of {longest} tokens, but there is room for only "
            f"{sampling.max_tokens}.",
            param="resume",
        )


def answer_room(
    text_tokens: int, media_tokens: Sequence[int], sampling: Sampling, limit: int
) -> int:
    """The answer's max_tokens: what was asked for, or else all that is left."""
    prompt = text_tokens + sum(media_tokens)
    room = limit - prompt
    name = "max_tokens" if sampling.HasField("max_tokens") else "min_tokens"
    asked = sampling.max_tokens or sampling.min_tokens
    if max(asked, 1) <= room:
        return sampling.max_tokens or room

    makeup = f"{text_tokens} of text"
    remedies = [f"lower {name} to {room}"] if room > 0 else []
    remedies.append("shorten the text")
    if media_tokens:
        listed = " + ".join(map(str, media_tokens[:_LISTED_ITEMS]))
        makeup += f", and {listed}{' + ...' * (len(media_tokens) > _LISTED_ITEMS)} of media"
        remedies.append("make the media smaller (max_media_tokens, detail, num_frames)")
    answer = f"{name} is {asked}" if asked else "an answer needs at least 1"
    raise ContextLengthExceeded(
        f"The prompt has {prompt} tokens ({makeup}) and {answer}. That is "
        f"{prompt + max(asked, 1)} in all, but the context holds {limit} (--max-model-len). "
        f"To fit, {', or '.join(remedies)}.",
        param=name if room > 0 else "messages",
    )
