"""Turns a step's chunks into tensors and runs the model on them, on every rank."""

import logging
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tandem_compute.devices import to_device_async
from tandem_compute.ops import Batch, Extent
from tandem_decoder.model.transformer import NO_TOKEN, Transformer
from tandem_decoder.scheduling.prompt import Position
from tandem_decoder.scheduling.scheduler import Chunk
from tandem_decoder.scheduling.sequence import Sequence

EmbeddingsOf = Callable[[Sequence], Mapping[bytes, Tensor]]
Media = list[tuple[int, Tensor]]  # The row of the step where an embedding starts, and its rows.

log = logging.getLogger(__name__)


@dataclass(slots=True)
class StepPlan:
    """What rank 0 sends to the other ranks. They get the embeddings through an all-reduce."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # For dynamic RoPE scaling: see Rotary.
    extents: list[Extent] = field(default_factory=list)
    last_rows: list[int] = field(default_factory=list)  # The rows that need logits.


def run_step(model: Transformer, chunks: list[Chunk], embeddings_of: EmbeddingsOf) -> Tensor | None:
    """Returns one row of logits for each chunk that needs them, or None if no chunk does."""
    plan, media = _plan(chunks, embeddings_of)
    if model.ranks.size == 1:
        return execute(model, plan, media)
    try:
        model.ranks.broadcast(pickle.dumps(plan))
        return execute(model, plan, media)
    except Exception as error:
        # The ranks are at different points of the step, and cannot be synchronised again.
        log.critical("A step failed, so all ranks stop: %r", error)
        os._exit(1)


def follow(model: Transformer) -> None:
    """Runs the steps that rank 0 sends, until it sends an empty message."""
    while message := model.ranks.broadcast():
        execute(model, pickle.loads(message), [])


@torch.inference_mode()
def execute(model: Transformer, plan: StepPlan, media: Media) -> Tensor | None:
    device, count = model.ops.device, len(plan.token_ids)
    indices = to_device_async(torch.tensor(plan.token_ids + plan.last_rows), device)
    planes = model.embed(indices[:count])[None]
    if NO_TOKEN in plan.token_ids:
        planes = torch.cat([planes, planes.new_zeros(model.arch.planes - 1, *planes.shape[1:])])
    for at, rows in media:
        planes[:, at : at + len(rows)] = to_device_async(rows, device).transpose(0, 1)
    x, *deeper_planes = model.ranks.all_reduce(planes)
    batch = Batch.of(plan.extents, *model.rotary(plan.positions, plan.lengths))
    x = model.forward(x, batch, deeper_planes)
    return model.logits(x.index_select(0, indices[count:])) if plan.last_rows else None


def _plan(chunks: list[Chunk], embeddings_of: EmbeddingsOf) -> tuple[StepPlan, Media]:
    plan, media = StepPlan(), []
    for chunk in chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        prompt, token_ids = sequence.prompt, sequence.token_ids[start:end]
        for span in prompt.spans_within(start, end):
            first = max(span.start, start)
            rows = embeddings_of(sequence)[span.handle][first - span.start : end - span.start]
            media.append((len(plan.token_ids) + first - start, rows))
            token_ids[first - start : first - start + len(rows)] = [NO_TOKEN] * len(rows)
        plan.token_ids += token_ids
        plan.positions += prompt.positions_of(start, end)
        plan.lengths += [max(index + 1, len(prompt)) for index in range(start, end)]
        plan.extents.append(Extent(start, end, sequence.blocks))
        if chunk.needs_logits:
            plan.last_rows.append(len(plan.token_ids) - 1)
    return plan, media
