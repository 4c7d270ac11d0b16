"""A prompt as the decoder sees it: tokens, their positions, and where embeddings go."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tandem_core.contract import POSITION_AXES
from tandem_core.v1.decoder_pb2 import PromptSegment

Positions = NDArray[np.int64]  # One row for each token: its time, height and width.


@dataclass(frozen=True, slots=True)
class PlacedSpan:
    handle: bytes
    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    token_ids: tuple[int, ...]
    positions: Positions
    spans: tuple[PlacedSpan, ...]
    # The position of the first output token. With 3-D positions, it differs from the length.
    next_position: int
    # The lengths of the prefixes that later prompts are likely to share, in rising order.
    prefix_ends: tuple[int, ...] = ()

    @classmethod
    def of(cls, segments: Iterable[PromptSegment]) -> Self:
        token_ids: list[int] = []
        positions: list[Positions] = []
        spans: list[PlacedSpan] = []
        origin = 0
        prefix_ends: set[int] = set()
        for segment in segments:
            prefix_ends.update(len(token_ids) + tokens for tokens in segment.prefix_ends)
            if not segment.HasField("span"):
                run = segment.tokens.token_ids
                token_ids += run
                positions.append(_text_positions(origin, len(run)))
                origin += len(run)
                continue
            span, rows = segment.span, segment.span.shape.rows
            spans.append(PlacedSpan(span.handle, len(token_ids), len(token_ids) + rows))
            token_ids += [span.placeholder_token_id] * rows
            if span.positions:
                offsets = np.array(list(span.positions), np.int64)
                positions.append(origin + offsets.reshape(rows, POSITION_AXES))
            else:
                positions.append(_text_positions(origin, rows))
            origin += span.advance
        ends = tuple(sorted(end for end in prefix_ends if 0 < end <= len(token_ids)))
        return cls(tuple(token_ids), np.concatenate(positions), tuple(spans), origin, ends)

    def __len__(self) -> int:
        return len(self.token_ids)

    def positions_of(self, start: int, end: int) -> Positions:
        """The positions of tokens [start, end). The range may include output tokens."""
        if end <= len(self):
            return self.positions[start:end]
        first = max(start, len(self))
        in_output = _text_positions(self.next_position + first - len(self), end - first)
        return np.concatenate([self.positions[start:], in_output])

    def spans_within(self, start: int, end: int) -> list[PlacedSpan]:
        if start >= len(self):
            return []
        return [span for span in self.spans if span.start < end and span.end > start]


def _text_positions(origin: int, count: int) -> Positions:
    return np.arange(origin, origin + count)[:, None].repeat(POSITION_AXES, 1)
