"""Chooses each item's resolution, so that a request's media fits its token limits."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tandem_core.errors import ContextLengthExceeded, InvalidRequest, naming_media_item
from tandem_core.v1.encoder_pb2 import Offer
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Family, MediaLayout
from tandem_encoder.media.types import MediaProbe

# The encoder refuses media only if it is over this many times the context length. A smaller excess
# is left to the gateway, whose error message can also give the number of text tokens.
_MAX_CONTEXT_LENGTHS = 4
# At least 1/8 of the context is kept for the text and the answer. While they need no more, a video
# has the same size in each turn of a chat, so its cached embeddings can be reused.
_RESERVED_CONTEXT_DIVISOR = 8
# A video with one of these options is not shrunk to fit the context.
_TOKEN_COUNT_OPTIONS = (
    *("num_frames", "fps", "max_frames"),
    *("min_pixels", "max_pixels", "shortest_edge", "longest_edge"),
)
_TOKENS_AROUND_AN_ITEM = 16  # For text that the chat template may add, such as "Video 1: ".
_SPECIAL_TOKEN_OR_CHARACTER = re.compile(r"<\|\w+\|>|.", re.DOTALL)


class ResolutionChoice:
    """An item's candidates, from the most tokens to the fewest, and the one chosen so far."""

    def __init__(self, name: str, family: Family, probe: MediaProbe, options: MediaOptions) -> None:
        self.name = name
        self.candidates = family.resolution_candidates(probe, options)
        self.index = 0
        sets_tokens = any(field.name in _TOKEN_COUNT_OPTIONS for field, _ in options.ListFields())
        self.shrinks_to_fit_context = probe.kind == "video" and not sets_tokens

    @property
    def rows(self) -> int:
        return self.candidates[self.index].rows

    @property
    def is_lowest(self) -> bool:
        return self.index == len(self.candidates) - 1

    @property
    def max_text_tokens(self) -> int:
        """A bound on the family's text for the item. A video has the same text at every size."""
        text = "".join(each for each in self.build_layout(-1).segments if isinstance(each, str))
        return len(_SPECIAL_TOKEN_OR_CHARACTER.findall(text)) + _TOKENS_AROUND_AN_ITEM

    def build_layout(self, index: int) -> MediaLayout:
        with naming_media_item(self.name):
            return self.candidates[index].build_layout()


@dataclass(frozen=True, slots=True)
class MediaTokenLimit:
    """The limits on a request's media tokens. Each token is one row of an embedding."""

    max_media_tokens: int | None = None
    context_length: int | None = None
    text_tokens: int = 0
    answer_tokens: int = 0
    refuses_far_over_context: bool = True

    @classmethod
    def from_offer(cls, offer: Offer) -> Self:
        limit = offer.max_media_tokens if offer.HasField("max_media_tokens") else None
        return cls(limit, offer.max_model_len or None, offer.text_tokens, offer.answer_tokens)

    def fit(self, choices: Sequence[ResolutionChoice]) -> list[MediaLayout]:
        """Lowers resolutions until the items fit, and returns each item's layout."""
        if self.max_media_tokens is not None:
            _lower(choices, excess=_total_rows(choices) - self.max_media_tokens)
            if _total_rows(choices) > self.max_media_tokens:
                raise InvalidRequest(
                    f"At its lowest resolution the media has {_total_rows(choices)} tokens, over "
                    f"max_media_tokens of {self.max_media_tokens}. Raise that, or send fewer "
                    "items or frames.",
                    param="max_media_tokens",
                )
        videos = [each for each in choices if each.shrinks_to_fit_context and not each.is_lowest]
        if self.context_length and videos:
            reserved = self.context_length // _RESERVED_CONTEXT_DIVISOR
            other_tokens = max(reserved, self.text_tokens + (self.answer_tokens or reserved // 2))
            other_tokens += sum(choice.max_text_tokens for choice in choices)
            _lower(videos, excess=_total_rows(choices) + other_tokens - self.context_length)
        self.check_context(_total_rows(choices))
        return [choice.build_layout(choice.index) for choice in choices]

    def check_context(self, rows: int) -> None:
        """Refuses media that is far longer than the context."""
        context = self.context_length
        if self.refuses_far_over_context and context and rows > _MAX_CONTEXT_LENGTHS * context:
            raise ContextLengthExceeded(
                f"The media has at least {rows} tokens, but the context holds {context} "
                "(--max-model-len). Send fewer items, frames (num_frames) or pages (pages), or "
                "lower the resolution (max_media_tokens).",
                param="messages",
            )


def _total_rows(choices: Sequence[ResolutionChoice]) -> int:
    return sum(choice.rows for choice in choices)


def _lower(choices: Sequence[ResolutionChoice], excess: int) -> None:
    """Lowers the resolution of the item with the most tokens, until `excess` tokens are saved."""
    largest_first = [(-choice.rows, number) for number, choice in enumerate(choices)]
    heapq.heapify(largest_first)
    while excess > 0 and largest_first:
        _, number = heapq.heappop(largest_first)
        choice = choices[number]
        if not choice.is_lowest:
            excess -= choice.rows - choice.candidates[choice.index + 1].rows
            choice.index += 1
            heapq.heappush(largest_first, (-choice.rows, number))
