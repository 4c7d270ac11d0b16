"""Dummy steps that compile a GPU's kernels and allocate its working memory."""

import math

import numpy as np
import torch

from tandem_compute.ops import Extent
from tandem_core.contract import BLOCK_TOKENS, MAX_TOP_LOGPROBS, POSITION_AXES
from tandem_core.model.state_slots import NO_STATE, StateSlots
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.model.transformer import NO_TOKEN, Transformer
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.worker.runner import StepPlan, execute, new_sampler

_COSTLIEST_SAMPLING = Sampling(repetition_penalty=2, top_logprobs=MAX_TOP_LOGPROBS)


def largest_step(model: Transformer, cache_dtype: torch.dtype, tokens: int, sequences: int) -> None:
    """Runs the step that needs the most memory, with media and sampling, in a temporary cache."""
    blocks = range(math.ceil(tokens / BLOCK_TOKENS))
    model.allocate_cache(len(blocks), cache_dtype, state_slots=1 if model.arch.delta else 0)
    plan = _plan(model, [NO_TOKEN] + [0] * (tokens - 1), [Extent(0, tokens, blocks)], sequences)
    logits = execute(model, plan, [])
    if logits is not None and model.ranks.rank == 0:
        sequence = Sequence(Prompt.of([PromptSegment(tokens=TokenRun(token_ids=[0]))]), b"", (), ())
        draws = [Draw(_COSTLIEST_SAMPLING, 0, sequence)] * sequences
        new_sampler(model, sequences)(logits, draws).wait()


def compile_kernels(model: Transformer, max_tokens: int, max_sequences: int) -> None:
    """Compiles every kernel and captures every graph that a step within these limits can need.

    The model's cache must have a block for each sequence, and a slot if it has states.
    """
    from tandem_compute.gpu.graphs import DECODE_BUCKETS, mixed_bucket

    # The largest step goes first, so that the smaller CUDA graphs can reuse its memory.
    most_tokens = {mixed_bucket(tokens): tokens for tokens in range(2, max_tokens + 1)}
    for tokens in reversed(most_tokens.values()):
        # The cache may be small. All tokens can share one block, because the results are unused.
        blocks = [0] * math.ceil(tokens / BLOCK_TOKENS)
        execute(model, _plan(model, [0] * tokens, [Extent(0, tokens, blocks)], sampled=1), [])

    for count in sorted({min(size, max_sequences) for size in DECODE_BUCKETS}, reverse=True):
        extents = [Extent(0, 1, [block]) for block in range(count)]
        execute(model, _plan(model, [0] * count, extents, count), [])

    # The head is outside the graphs, and its kernel depends on the exact number of rows.
    for count in range(max_sequences, 0, -1):
        model.logits(torch.zeros(count, model.arch.width, device=model.ops.device))


def _plan(
    model: Transformer, token_ids: list[int], extents: list[Extent], sampled: int
) -> StepPlan:
    for slot, extent in enumerate(extents):
        extent.state = StateSlots(NO_STATE, slot) if model.state_slots else None
    positions = np.zeros((len(token_ids), POSITION_AXES), np.int64)
    return StepPlan(
        np.array(token_ids), positions, positions[:, 0] + 1, extents, np.arange(sampled)
    )
