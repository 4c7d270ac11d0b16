"""Turns a step's chunks into tensors and runs the model on them, on every rank."""

import logging
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem_compute.devices import to_device_async
from tandem_compute.ops import Batch, Extent, token_indices
from tandem_core.contract import POSITION_AXES
from tandem_decoder.model.transformer import NO_TOKEN, Transformer
from tandem_decoder.sampling import cpu
from tandem_decoder.sampling.draws import Sampler
from tandem_decoder.scheduling.prompt import Positions
from tandem_decoder.scheduling.scheduler import Chunk
from tandem_decoder.scheduling.sequence import FIRST_PLACEHOLDER, Sequence

EmbeddingsOf = Callable[[Sequence], Mapping[bytes, Tensor]]
Media = list[tuple[int, Tensor]]  # The row of the step where an embedding starts, and its rows.

log = logging.getLogger(__name__)


@dataclass(slots=True)
class StepPlan:
    """What rank 0 sends to the other ranks. They get the embeddings through an all-reduce."""

    token_ids: NDArray[np.int64]  # These may include NO_TOKEN and placeholders.
    positions: Positions
    lengths: NDArray[np.integer]  # For dynamic RoPE scaling: see Rotary.
    extents: list[Extent]
    last_rows: NDArray[np.int64]  # The rows that need logits.


def new_sampler(model: Transformer, max_sequences: int) -> Sampler:
    # Chosen by the kernels, not the device, so that Triton's interpreter runs the GPU sampler.
    if model.ops.name != "triton":
        return cpu.sample_all
    from tandem_decoder.sampling.gpu import GpuSampler

    return GpuSampler(model.ops.device, model.arch.vocabulary, max_sequences)


def run_step(
    model: Transformer,
    chunks: list[Chunk],
    embeddings_of: EmbeddingsOf,
    sampled: Tensor | None = None,
) -> Tensor | None:
    """Returns one row of logits for each chunk that needs them, or None if no chunk does.

    `sampled` has the previous step's token ids, which replace the placeholders.
    """
    plan, media = _plan(chunks, embeddings_of)
    if model.ranks.size == 1:
        return execute(model, plan, media, sampled)
    try:
        model.ranks.broadcast(pickle.dumps(plan))
        return execute(model, plan, media, sampled)
    except Exception as error:
        # The ranks are at different points of the step, and cannot be synchronised again.
        log.critical("A step failed, so all ranks stop: %r", error)
        os._exit(1)


def follow(model: Transformer) -> None:
    """Runs the steps that rank 0 sends, until it sends an empty message."""
    while message := model.ranks.broadcast():
        execute(model, pickle.loads(message), [])


@torch.inference_mode()
def execute(
    model: Transformer, plan: StepPlan, media: Media, sampled: Tensor | None = None
) -> Tensor | None:
    device = model.ops.device
    unread_rows = np.flatnonzero(plan.token_ids <= FIRST_PLACEHOLDER)
    sampled_rows = FIRST_PLACEHOLDER - plan.token_ids[unread_rows]
    parts = plan.token_ids, plan.last_rows, unread_rows, sampled_rows
    uploaded = to_device_async(torch.from_numpy(np.concatenate(parts)), device)
    token_ids, last_rows, targets, sources = uploaded.split_with_sizes(list(map(len, parts)))
    if len(unread_rows):
        # Only rank 0 samples. The other ranks add zeros.
        tokens = torch.zeros_like(sources) if sampled is None else sampled.index_select(0, sources)
        token_ids.index_copy_(0, targets, model.ranks.all_reduce(tokens))

    planes = model.embed(token_ids)[None]
    if NO_TOKEN in plan.token_ids:
        planes = torch.cat([planes, planes.new_zeros(model.arch.planes - 1, *planes.shape[1:])])
    for at, rows in media:
        planes[:, at : at + len(rows)] = to_device_async(rows, device).transpose(0, 1)
    x, *deeper_planes = model.ranks.all_reduce(planes)
    batch = Batch.of(plan.extents, *model.rotary(plan.positions, plan.lengths))
    if model.state_slots:
        model.restore_partial_blocks(plan.extents)
    x = model.forward(x, batch, deeper_planes)
    if model.state_slots:
        model.save_partial_blocks(plan.extents)
    return model.logits(x.index_select(0, last_rows)) if len(plan.last_rows) else None


def _plan(chunks: list[Chunk], embeddings_of: EmbeddingsOf) -> tuple[StepPlan, Media]:
    extents = [Extent(chunk.start, chunk.end, chunk.blocks, chunk.state) for chunk in chunks]
    indices, row_counts = token_indices(extents)
    ends = row_counts.cumsum()
    prompts = [chunk.sequence.prompt for chunk in chunks]
    prompt_lengths = np.array([len(prompt.token_ids) for prompt in prompts])
    token_ids: list[int] = []
    for chunk in chunks:
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]

    # All rows are first planned as output tokens, which most are. The prompts' rows follow below.
    shifts = np.array([prompt.next_position for prompt in prompts]) - prompt_lengths
    plan = StepPlan(
        np.array(token_ids),
        (indices + shifts.repeat(row_counts))[:, None].repeat(POSITION_AXES, 1),
        np.maximum(indices + 1, prompt_lengths.repeat(row_counts)),
        extents,
        ends[[chunk.needs_logits for chunk in chunks]] - 1,
    )
    media = []
    for number in np.flatnonzero(indices[ends - row_counts] < prompt_lengths).tolist():
        chunk, prompt = chunks[number], prompts[number]
        row_of_first_token = int(ends[number]) - chunk.end
        positions = prompt.positions_of(chunk.start, chunk.end)
        plan.positions[row_of_first_token + chunk.start : ends[number]] = positions
        for span in prompt.spans_within(chunk.start, chunk.end):
            first, embedding = (
                max(span.start, chunk.start),
                embeddings_of(chunk.sequence)[span.handle],
            )
            rows = embedding[first - span.start : chunk.end - span.start]
            at = row_of_first_token + first
            plan.token_ids[at : at + len(rows)] = NO_TOKEN
            media.append((at, rows))
    return plan, media
