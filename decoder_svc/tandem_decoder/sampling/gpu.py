"""sampler.py's choices for a whole batch on a GPU, from which only the results come back.

Sums over the vocabulary are in integers, so they are exact in whatever order a kernel adds.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tandem_compute.devices import staged
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_decoder.sampling.cpu import Draw, NotFinite, Outcome

_ONE = 2.0**40  # With 2^22 tokens of this weight, the sum still fits 63 bits.


@torch.inference_mode()
def sample_all(logits: Tensor, draws: Sequence[Draw]) -> list[Outcome]:
    is_finite = logits.isfinite().all(1)
    logits = logits.where(is_finite[:, None], 0)
    scores = _adjusted(logits, draws)
    chosen = scores.argmax(1)
    if rows := [row for row, draw in enumerate(draws) if not draw.is_greedy]:
        at = _beside(logits, rows)
        chosen[at] = _drawn(scores[at], [draws[row] for row in rows])
    reported = [row for row, draw in enumerate(draws) if draw.sampling.HasField("top_logprobs")]
    if reported:
        at, most = _beside(logits, reported), max(draw.sampling.top_logprobs for draw in draws)
        token_ids, logprobs = _logprobs(logits[at], chosen[at], most)

    # The step's first wait for the device.
    results = chosen.where(is_finite, -1).tolist()
    tokens = [GeneratedToken(token_id=max(token_id, 0)) for token_id in results]
    if reported:
        for row, ids, values in zip(reported, token_ids.tolist(), logprobs.tolist(), strict=True):
            tokens[row].logprob = values[0]
            for token_id, logprob in [*zip(ids, values, strict=True)][1:]:
                tokens[row].top_logprobs.add(token_id=token_id, logprob=logprob)
            del tokens[row].top_logprobs[draws[row].sampling.top_logprobs :]
    return [token if n >= 0 else NotFinite() for n, token in zip(results, tokens, strict=True)]


def _beside(tensor: Tensor, values: object, dtype: torch.dtype | None = None) -> Tensor:
    return staged(torch.as_tensor(values, dtype=dtype), tensor.device)


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    scores, vocabulary = logits.clone(), logits.shape[1]
    flat = scores.view(-1)
    seen = [draw.repeated() + row * vocabulary for row, draw in enumerate(draws)]
    if any(map(len, seen)):
        penalties = [draw.sampling.repetition_penalty for draw in draws]
        penalty = _beside(flat, np.repeat(penalties, list(map(len, seen))), torch.float32)
        at = _beside(flat, np.concatenate(seen))
        flat[at] *= torch.where(flat[at] < 0, penalty, 1 / penalty)
    offsets = {
        row * vocabulary + token_id: offset
        for row, draw in enumerate(draws)
        for token_id, offset in draw.offsets().items()
    }
    if offsets:
        flat[_beside(flat, [*offsets])] += _beside(flat, [*offsets.values()], torch.float32)
    for row, draw in enumerate(draws):
        if draw.allowed is not None:
            scores[row].masked_fill_(_beside(flat, ~draw.allowed), -math.inf)
    return scores


def _drawn(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    vocabulary = scores.shape[1]
    settings = [
        (s.temperature, s.top_k if s.top_k > 0 else vocabulary, s.top_p or 1, s.min_p, d.uniform())
        for d in draws
        for s in [d.sampling]
    ]
    columns = _beside(scores, settings, torch.float64).split(1, dim=1)
    temperature, top_k, top_p, min_p, uniform = columns
    shifted = scores - scores.amax(1, keepdim=True)
    # Capped, since a ruled-out token's infinity over an infinite temperature would be NaN.
    weights = _as_integers((shifted / temperature.clamp(max=1e30).float()).exp())
    if any(count < vocabulary or share < 1 for _, count, share, _, _ in settings):
        order = shifted.argsort(dim=1, descending=True, stable=True)
        ranked = weights.gather(1, order) * (torch.arange(vocabulary, device=order.device) < top_k)
        running = ranked.cumsum(1)
        is_kept = running - ranked < (top_p * running[:, -1:]).ceil().long()
        weights.scatter_(1, order, ranked * is_kept)
    running = (weights * (weights >= (min_p * _ONE).long())).cumsum(1)
    point = (uniform * running[:, -1:]).long().minimum(running[:, -1:] - 1)
    return torch.searchsorted(running, point, right=True)[:, 0]


def _logprobs(logits: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Token ids and their log probabilities: the chosen token's, and then the likeliest."""
    shifted = logits - logits.amax(1, keepdim=True)
    log_total = (_as_integers(shifted.exp()).sum(1, keepdim=True).double() / _ONE).log()
    token_ids = chosen[:, None]
    if count:
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        token_ids = torch.cat([token_ids, likeliest], dim=1)
    return token_ids, shifted.gather(1, token_ids) - log_total


def _as_integers(weights: Tensor) -> Tensor:
    return (weights * _ONE).round().long()
