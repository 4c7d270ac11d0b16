"""Chooses each item's resolution, so that a request's media fits what it may cost."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tandem_core.errors import ContextLengthExceeded, InvalidRequest, naming
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Arrangement, Family, ResolutionCandidate
from tandem_encoder.media.types import MediaProbe

_HOPELESS_CONTEXTS = 4
# Text and answer get at least one part in so many of the context. While they need no more, a
# video's size does not change from turn to turn, and its cached rows stay of use.
_SPARE_PARTS = 8
_TOKENS_AROUND_AN_ITEM = 16  # For what a template may write, such as "Video 1: ".
_COST_OPTIONS = {"num_frames", "fps", "max_frames", "min_pixels", "max_pixels"}
_AT_MOST_ONE_TOKEN = re.compile(r"<\|\w+\|>|.", re.DOTALL)


@dataclass(slots=True)
class Claim:
    """What an item would cost, on the rung that it has been brought down to so far."""

    name: str
    ladder: list[ResolutionCandidate]
    yields_to_context: bool  # A video whose cost no option has set.
    step: int = 0

    @classmethod
    def of(cls, name: str, family: Family, probe: MediaProbe, options: MediaOptions) -> Self:
        is_set = any(field.name in _COST_OPTIONS for field, _ in options.ListFields())
        return cls(name, family.ladder(probe, options), probe.kind == "video" and not is_set)

    @property
    def rows(self) -> int:
        return self.ladder[self.step].rows

    @property
    def is_lowest(self) -> bool:
        return self.step == len(self.ladder) - 1

    @property
    def most_text_tokens(self) -> int:
        """The family's own text, which is the same on every rung wherever a video has several."""
        text = "".join(each for each in self.arrange(-1).segments if isinstance(each, str))
        return len(_AT_MOST_ONE_TOKEN.findall(text)) + _TOKENS_AROUND_AN_ITEM

    def arrange(self, step: int) -> Arrangement:
        with naming(self.name):
            return self.ladder[step].arrange()


@dataclass(frozen=True, slots=True)
class Budget:
    max_media_tokens: int | None = None
    context: int | None = None
    text_tokens: int = 0
    answer_tokens: int = 0
    refuses: bool = True  # Media that is far beyond the context.

    def refuse_hopeless(self, claims: Sequence[Claim]) -> None:
        """Spares reading the other items, once those so far cannot fit on any rung."""
        self._refuse_far_over(sum(claim.ladder[-1].rows for claim in claims))

    def fit(self, claims: Sequence[Claim]) -> list[Arrangement]:
        if self.max_media_tokens is not None:
            _lower(claims, by=_rows(claims) - self.max_media_tokens)
            if _rows(claims) > self.max_media_tokens:
                raise InvalidRequest(
                    f"At its lowest resolution the media has {_rows(claims)} tokens, over "
                    f"max_media_tokens of {self.max_media_tokens}. Raise that, or send fewer "
                    "items or frames.",
                    param="max_media_tokens",
                )
        yielding = [claim for claim in claims if claim.yields_to_context and not claim.is_lowest]
        if self.context and yielding:
            spare = self.context // _SPARE_PARTS
            others = max(spare, self.text_tokens + (self.answer_tokens or spare // 2))
            others += sum(claim.most_text_tokens for claim in claims)
            _lower(yielding, by=_rows(claims) + others - self.context)
        self._refuse_far_over(_rows(claims))
        return [claim.arrange(claim.step) for claim in claims]

    def _refuse_far_over(self, rows: int) -> None:
        """A nearer miss is left to the gateway, which can give the text's numbers too."""
        if self.refuses and self.context and rows > _HOPELESS_CONTEXTS * self.context:
            raise ContextLengthExceeded(
                f"The media has at least {rows} tokens, but the context holds {self.context} "
                "(--max-model-len). Send fewer items or fewer frames (num_frames), or lower the "
                "resolution (max_media_tokens).",
                param="messages",
            )


def _rows(claims: Sequence[Claim]) -> int:
    return sum(claim.rows for claim in claims)


def _lower(claims: Sequence[Claim], by: int) -> None:
    """Steps the dearest item down its ladder, again and again, until `by` rows are saved."""
    dearest = [(-claim.rows, place) for place, claim in enumerate(claims)]
    heapq.heapify(dearest)
    while by > 0 and dearest:
        _, place = heapq.heappop(dearest)
        if not (claim := claims[place]).is_lowest:
            by -= claim.rows - claim.ladder[claim.step + 1].rows
            claim.step += 1
            heapq.heappush(dearest, (-claim.rows, place))
