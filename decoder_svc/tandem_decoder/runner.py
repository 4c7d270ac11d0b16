"""Turns a step's chunks into tensors and runs the model on them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tandem_compute.ops import Batch, Extent
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.prompt import Position
from tandem_decoder.sampler import Scores
from tandem_decoder.scheduler import Chunk
from tandem_decoder.sequence import Sequence

RowsOf = Callable[[Sequence], Mapping[bytes, Tensor]]


@torch.inference_mode()
def run_step(model: Transformer, chunks: list[Chunk], rows_of: RowsOf) -> dict[Sequence, Scores]:
    """The next token's logits, for each sequence whose chunk reaches its end."""
    token_ids: list[int] = []
    positions: list[Position] = []
    last_rows: dict[Sequence, int] = {}
    media: list[tuple[int, Tensor]] = []
    for chunk in chunks:
        sequence = chunk.sequence
        for span in sequence.prompt.spans_within(chunk.start, chunk.end):
            first = max(span.start, chunk.start)
            rows = rows_of(sequence)[span.handle][first - span.start : chunk.end - span.start]
            media.append((len(token_ids) + first - chunk.start, rows))
        token_ids += sequence.token_ids[chunk.start : chunk.end]
        positions += sequence.prompt.positions_of(chunk.start, chunk.end)
        if chunk.reaches_the_end:
            last_rows[sequence] = len(token_ids) - 1

    x = model.embed(torch.tensor(token_ids))
    for at, rows in media:
        x[at : at + len(rows)] = rows[:, 0]
    extents = [Extent(chunk.start, chunk.end, chunk.sequence.blocks) for chunk in chunks]
    x = model.forward(x, Batch.of(extents, *model.rotary(torch.tensor(positions))))
    if not last_rows:
        return {}
    logits = model.logits(x.index_select(0, torch.tensor(list(last_rows.values()))))
    return dict(zip(last_rows, logits.numpy(), strict=True))
