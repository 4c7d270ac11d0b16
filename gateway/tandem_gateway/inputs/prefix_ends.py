"""Marks the prefixes that later prompts are likely to share. The decoder saves states there."""

from collections.abc import Iterable, Sequence
from itertools import islice

from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.layout_pb2 import Layout


def mark_turn_starts(prompt: Sequence[PromptSegment], turn_start_id: int) -> None:
    """Marks the second turn and the last. The first may be system text that the template adds.

    A follow-up does not share the whole prompt, because templates drop or rewrite the thinking
    markers at its end.
    """
    starts = [
        (segment, index + 1)
        for segment in prompt
        for index, token_id in enumerate(segment.tokens.token_ids)
        if token_id == turn_start_id
    ]
    for segment, tokens in starts[1:-1][:1] + starts[-1:]:
        segment.prefix_ends.append(tokens)


def mark_media_ends(prompt: Sequence[PromptSegment], items: Iterable[Layout]) -> None:
    """Marks each item's last span, so that another question about it needs no embedding."""
    spans = (segment for segment in prompt if segment.HasField("span"))
    for layout in items:
        count = sum(segment.HasField("span") for segment in layout.segments)
        for last in list(islice(spans, count))[-1:]:
            last.prefix_ends.append(last.span.shape.rows)
