"""Messages and layouts to a prompt. Media goes by position, so users' text can only be text."""

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence

from tandem_core.errors import ContractViolation, InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.model.template import ChatTemplate, Turn
from tandem_core.model.tokenizer import MEDIA_MARK, Tokenizer
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.gateway_pb2 import Message
from tandem_core.v1.layout_pb2 import Layout, Span
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE

IMAGE_TOKEN = "<IMAGE_TOKEN>"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def check_messages(messages: Sequence[Message]) -> None:
    if not messages:
        raise InvalidRequest("messages is empty.", param="messages")
    for turn, message in enumerate(messages):
        if message.role not in _ROLES:
            raise InvalidRequest(
                f"messages[{turn}] has the role {message.role!r}. Use one of {', '.join(_ROLES)}.",
                param=f"messages[{turn}].role",
            )
        if message.reasoning_content and message.role != "assistant":
            raise InvalidRequest(
                f"messages[{turn}] has reasoning_content, which only an assistant's message takes.",
                param=f"messages[{turn}].reasoning_content",
            )


def token_ids_of(prompt: Sequence[PromptSegment]) -> Iterator[int]:
    for segment in prompt:
        yield from segment.tokens.token_ids
        yield from itertools.repeat(segment.span.placeholder_token_id, segment.span.shape.rows)


class PromptBuilder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer

    def variables_of(self, chat_template_kwargs: str) -> Json:
        try:
            given = json.loads(chat_template_kwargs or "{}")
            variables = {name: self._escaped(value) for name, value in given.items()}
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest(
                "chat_template_kwargs must be a JSON object, with whole characters in its strings.",
                param="chat_template_kwargs",
            ) from None
        for name in variables.keys() - self._template.variables:
            raise InvalidRequest(
                f"chat_template_kwargs has {name[:100]!r}, which this model's template never "
                f"reads. It reads: {', '.join(self._template.variables) or 'none'}.",
                param="chat_template_kwargs",
            )
        return variables

    def build(
        self, messages: Sequence[Message], layouts: Sequence[Layout], variables: Json | None = None
    ) -> list[PromptSegment]:
        """`layouts` has one entry for each media part, in order."""
        upcoming = iter(layouts)
        contents = [_content(message, turn, upcoming) for turn, message in enumerate(messages)]
        placed = [part for content in contents for part in content if isinstance(part, Layout)]
        turns = [
            Turn(
                _ROLES[message.role],
                [self._template_part(part) for part in content],
                self._tokenizer.escape(message.reasoning_content),
            )
            for message, content in zip(messages, contents, strict=True)
        ]
        markers = {layout.slot.marker for layout in placed} - {""}
        first, *others = self._around_media(turns, variables, markers)
        if len(others) != len(placed):
            self._refuse_misplaced_media(turns, contents, variables, markers)
            raise ContractViolation(
                f"The chat template left {len(others)} places for {len(placed)} media items."
            )
        pieces: list[str | Span] = [first]
        for layout, following in zip(placed, others, strict=True):
            pieces += [s.span if s.HasField("span") else s.text for s in layout.segments]
            pieces.append(following)
        return list(self._tokenised(pieces))

    def _around_media(
        self, turns: list[Turn], variables: Json | None, markers: set[str]
    ) -> list[str]:
        rendered = self._template.render(turns, variables)
        for marker in sorted(markers, key=len, reverse=True):
            rendered = rendered.replace(marker, MEDIA_MARK)
        return rendered.split(MEDIA_MARK)

    def _refuse_misplaced_media(
        self,
        turns: list[Turn],
        contents: list[list[str | Layout]],
        variables: Json | None,
        markers: set[str],
    ) -> None:
        """Many templates drop or quote media that is not a user's."""
        holders = [
            at
            for at, content in enumerate(contents)
            if turns[at].role != "user" and any(isinstance(part, Layout) for part in content)
        ]

        def is_lost_by(last: int) -> bool:
            """Whether any media is lost once that of the later holders is taken out."""
            later = {at for at in holders if at > last}
            kept = [t._replace(parts=[]) if at in later else t for at, t in enumerate(turns)]
            parts = (p for at, content in enumerate(contents) if at not in later for p in content)
            items = sum(isinstance(part, Layout) for part in parts)
            return len(self._around_media(kept, variables, markers)) - 1 != items

        if holders and not is_lost_by(-1):
            at = holders[bisect.bisect_left(holders, True, key=is_lost_by)]
            raise InvalidRequest(
                f"messages[{at}] has media, and this model's chat template shows none in a "
                f"{turns[at].role} message. Move it to a user message.",
                param=f"messages[{at}]",
            )

    def _escaped(self, value: object) -> object:
        match value:
            case str():
                # Encoding refuses half of a surrogate pair, which could pass for an escape.
                return self._tokenizer.escape(value.encode().decode())
            case list():
                return [self._escaped(each) for each in value]
            case dict():
                return {self._escaped(name): self._escaped(each) for name, each in value.items()}
        return value

    def _template_part(self, part: str | Layout) -> Json:
        if isinstance(part, str):
            return {"type": "text", "text": self._tokenizer.escape(part)}
        if part.HasField("slot"):
            return {"type": part.slot.part_type}
        return {"type": "text", "text": MEDIA_MARK}

    def _tokenised(self, pieces: list[str | Span]) -> Iterator[PromptSegment]:
        # Neighbouring texts are joined first, since a token may straddle two of them.
        text = ""
        for piece in (*pieces, None):
            if isinstance(piece, str):
                text += piece
                continue
            if text:
                yield PromptSegment(tokens=TokenRun(token_ids=self._tokenizer.encode(text)))
            if piece is not None:
                yield PromptSegment(span=piece)
            text = ""


def _content(message: Message, turn: int, layouts: Iterator[Layout]) -> list[str | Layout]:
    """A message's texts and layouts, with its images moved to where the text asks for them."""
    content = [next(layouts) if part.HasField("media") else part.text for part in message.parts]
    images = [p for p in content if isinstance(p, Layout) and p.kind == MEDIA_KIND_IMAGE]
    marks = sum(part.count(IMAGE_TOKEN) for part in content if isinstance(part, str))
    if not images or not marks:
        return [part for part in content if part != ""]
    if marks != len(images):
        raise InvalidRequest(
            f"messages[{turn}] has {marks} {IMAGE_TOKEN} markers for {len(images)} images. "
            "Give one for each image, or none.",
            param=f"messages[{turn}]",
        )
    moved: list[str | Layout] = []
    for part in content:
        if isinstance(part, str):
            first, *others = part.split(IMAGE_TOKEN)
            moved.append(first)
            for following in others:
                moved += [images.pop(0), following]
        elif part.kind != MEDIA_KIND_IMAGE:
            moved.append(part)
    return [part for part in moved if part != ""]
