"""A prompt as the decoder sees it: tokens, their positions, and where embeddings go."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from tandem_core.contract import POSITION_AXES
from tandem_core.v1.decoder_pb2 import PromptSegment

Position = tuple[int, ...]  # Time, height, width.


@dataclass(frozen=True, slots=True)
class PlacedSpan:
    handle: bytes
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: tuple[int, ...]
    positions: tuple[Position, ...]
    spans: tuple[PlacedSpan, ...]
    # Where the answer begins. Media with 3-D positions makes this differ from the length.
    next_position: int

    @classmethod
    def of(cls, segments: Iterable[PromptSegment]) -> Self:
        token_ids: list[int] = []
        positions: list[Position] = []
        spans: list[PlacedSpan] = []
        origin = 0
        for segment in segments:
            if not segment.HasField("span"):
                run = segment.tokens.token_ids
                token_ids += run
                positions += _counting_from(origin, len(run))
                origin += len(run)
                continue
            span, rows = segment.span, segment.span.shape.rows
            spans.append(PlacedSpan(span.handle, len(token_ids), len(token_ids) + rows))
            token_ids += [span.placeholder_token_id] * rows
            placed = [origin + offset for offset in span.positions]
            positions += [
                tuple(placed[at : at + POSITION_AXES])
                for at in range(0, len(placed), POSITION_AXES)
            ] or _counting_from(origin, rows)
            origin += span.advance
        return cls(tuple(token_ids), tuple(positions), tuple(spans), origin)

    def __len__(self) -> int:
        return len(self.token_ids)

    def positions_of(self, start: int, end: int) -> list[Position]:
        """For tokens [start, end), which may run on into the answer."""
        first = max(start, len(self))
        in_answer = _counting_from(self.next_position + first - len(self), end - first)
        return [*self.positions[start:end], *in_answer]

    def spans_within(self, start: int, end: int) -> list[PlacedSpan]:
        if start >= len(self):
            return []
        return [span for span in self.spans if span.start < end and span.end > start]


def _counting_from(origin: int, count: int) -> list[Position]:
    return [(position,) * POSITION_AXES for position in range(origin, origin + count)]
