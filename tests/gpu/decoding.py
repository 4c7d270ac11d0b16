"""Runs a decoder step by step, without a server."""

import torch

from tandem_compute import distributed
from tandem_compute.devices import set_current_device
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.loading.weights import Weights
from tandem_compute.ranks import Ranks
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.state_slots import NO_STATE, StateSlots
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_decoder.model.families import architecture_of
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Chunk
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.worker.runner import follow, run_step

MEDIA_ROWS = 3
BLOCKS, STATE_SLOTS = 6, 4
SINGLE_RANK = Ranks()


def load(folder, ops, dtype="float32", ranks=SINGLE_RANK):
    weights = Weights(Checkpoint(folder), dtype)
    model = Transformer(architecture_of(weights), weights, ops, ranks)
    model.allocate_cache(BLOCKS, weights.dtype, STATE_SLOTS if model.arch.delta else 0)
    return model


def sequences():
    """Three sequences. The first has media, and its answer crosses into a second block."""
    media = PromptSegment()
    media.span.handle, media.span.shape.rows, media.span.advance = b"media", MEDIA_ROWS, MEDIA_ROWS
    runs = [PromptSegment(tokens=TokenRun(token_ids=range(n, 2 * n))) for n in (5, 7, 2, 1)]
    made = []
    for n, segments in enumerate(([runs[0], media, runs[1]], runs[2:3], runs[3:])):
        made.append(Sequence(Prompt.of(segments), b"", (), ()))
        made[-1].blocks = [BLOCKS - 1 - n, n]
    return made


def step(model, running, max_rows=100, sampled=None):
    """Runs one step. Returns the logits of the sequences whose last token it computes."""
    shape = MEDIA_ROWS, model.arch.planes, model.arch.width
    media = {b"media": torch.linspace(0, 999, torch.Size(shape).numel()).sin().view(shape)}
    chunks = [
        Chunk(s, s.num_computed_tokens, s.num_computed_tokens + min(s.num_pending_tokens, max_rows))
        for s in running
    ]
    for chunk in chunks if model.state_slots else ():
        own = chunk.blocks[1]  # No two sequences share this number.
        chunk.state = StateSlots(own if chunk.start else NO_STATE, own)
    logits = run_step(model, chunks, lambda _: media, sampled)
    for chunk in chunks:
        chunk.sequence.num_computed_tokens = chunk.end
    return logits


def decode(model, answers=None):
    """Returns greedy tokens and their logits, from prefill, mixed and decode steps.

    With `answers`, those tokens are fed back in place of the model's own (teacher forcing).
    """
    running, rows, sampled, unread = sequences(), [], None, []
    for batch in (running, running, running, running[:1]):
        logits = step(model, batch, max_rows=9, sampled=sampled).cpu()
        # As in the engine, a step takes the previous step's tokens from the device.
        for sequence, token_id in unread:
            sequence.token_ids[-1] = token_id
        token_ids = answers[len(rows) :][: len(logits)] if answers else logits.argmax(1).tolist()
        unread = list(zip([s for s in batch if not s.num_pending_tokens], token_ids, strict=True))
        for row, (sequence, _) in enumerate(unread):
            sequence.add_placeholder(row)
        sampled = torch.tensor(token_ids, device=model.ops.device)
        rows += logits
    return torch.stack(rows).argmax(1).tolist(), torch.stack(rows)


def decode_as_rank(rank, folder, device_type, work, answers_by_dtype):
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    set_current_device(device)
    group = distributed.RankGroup(device, timeout_s=120, deterministic=False)
    with group.connected(Ranks(rank, 2), (work / "meeting").as_uri()) as ranks:
        for dtype, answers in answers_by_dtype.items():
            ops = TritonOps(device, getattr(torch, dtype), deterministic=False)
            model = load(folder, ops, dtype, ranks)
            if rank:
                follow(model)
            else:
                torch.save(decode(model, answers), work / f"{dtype}.pt")
                ranks.broadcast()
