"""The GPU sampler. It samples a batch as cpu.py does, and copies only the results to the host.

Sums over the vocabulary use integers, so they do not depend on the order in which a kernel adds.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tandem_compute.devices import to_device_async
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_decoder.sampling.cpu import Draw, NotFinite, Outcome

_ONE = 2.0**40  # A weight of 1 in fixed point. The sum of 2^22 such weights fits in 63 bits.


@torch.inference_mode()
def sample_all(logits: Tensor, draws: Sequence[Draw]) -> list[Outcome]:
    is_finite = logits.isfinite().all(1)
    logits = logits.where(is_finite[:, None], 0)
    scores = _adjusted(logits, draws)
    chosen = scores.argmax(1)
    if rows := [row for row, draw in enumerate(draws) if not draw.is_greedy]:
        at = _to_device(logits, rows)
        chosen[at] = _sample_randomly(scores[at], [draws[row] for row in rows])
    reported = [row for row, draw in enumerate(draws) if draw.sampling.HasField("top_logprobs")]
    if reported:
        at = _to_device(logits, reported)
        count = max(draw.sampling.top_logprobs for draw in draws)
        token_ids, logprobs = _logprobs(logits[at], chosen[at], count)

    # This is the step's first synchronisation with the device. -1 marks a row that is not finite.
    results = chosen.where(is_finite, -1).tolist()
    tokens = [GeneratedToken(token_id=max(token_id, 0)) for token_id in results]
    if reported:
        for row, ids, values in zip(reported, token_ids.tolist(), logprobs.tolist(), strict=True):
            tokens[row].logprob = values[0]
            top = slice(1, 1 + draws[row].sampling.top_logprobs)
            for token_id, logprob in zip(ids[top], values[top], strict=True):
                tokens[row].top_logprobs.add(token_id=token_id, logprob=logprob)
    return [token if n >= 0 else NotFinite() for n, token in zip(results, tokens, strict=True)]


def _to_device(like: Tensor, values: object, dtype: torch.dtype | None = None) -> Tensor:
    return to_device_async(torch.as_tensor(values, dtype=dtype), like.device)


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    scores, vocabulary = logits.clone(), logits.shape[1]
    flat = scores.view(-1)
    seen = [draw.seen_tokens() + row * vocabulary for row, draw in enumerate(draws)]
    if any(map(len, seen)):
        penalties = [draw.sampling.repetition_penalty for draw in draws]
        penalty = _to_device(flat, np.repeat(penalties, list(map(len, seen))), torch.float32)
        at = _to_device(flat, np.concatenate(seen))
        flat[at] *= torch.where(flat[at] < 0, penalty, 1 / penalty)
    offsets = {
        row * vocabulary + token_id: offset
        for row, draw in enumerate(draws)
        for token_id, offset in draw.offsets().items()
    }
    if offsets:
        at = _to_device(flat, list(offsets))
        flat[at] += _to_device(flat, list(offsets.values()), torch.float32)
    for row, draw in enumerate(draws):
        if draw.allowed is not None:
            scores[row].masked_fill_(_to_device(flat, ~draw.allowed), -math.inf)
    return scores


def _sample_randomly(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    vocabulary = scores.shape[1]
    settings = []
    for draw in draws:
        params = draw.sampling
        count = params.top_k if params.top_k > 0 else vocabulary
        share = params.top_p or 1
        settings.append((params.temperature, count, share, params.min_p, draw.uniform()))
    columns = _to_device(scores, settings, torch.float64).split(1, dim=1)
    temperature, top_k, top_p, min_p, uniform = columns
    shifted = scores - scores.amax(1, keepdim=True)
    # The temperature is capped, because a masked token's -inf divided by inf would be NaN.
    weights = _as_integers((shifted / temperature.clamp(max=1e30).float()).exp())
    if any(count < vocabulary or share < 1 for _, count, share, _, _ in settings):
        order = shifted.argsort(dim=1, descending=True, stable=True)
        ranked = weights.gather(1, order) * (torch.arange(vocabulary, device=order.device) < top_k)
        cumulative = ranked.cumsum(1)
        is_kept = cumulative - ranked < (top_p * cumulative[:, -1:]).ceil().long()
        weights.scatter_(1, order, ranked * is_kept)
    cumulative = (weights * (weights >= (min_p * _ONE).long())).cumsum(1)
    point = (uniform * cumulative[:, -1:]).long().minimum(cumulative[:, -1:] - 1)
    return torch.searchsorted(cumulative, point, right=True)[:, 0]


def _logprobs(logits: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Token ids and their log probabilities: the chosen token first, then the top `count`."""
    shifted = logits - logits.amax(1, keepdim=True)
    log_total = (_as_integers(shifted.exp()).sum(1, keepdim=True).double() / _ONE).log()
    token_ids = chosen[:, None]
    if count:
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        token_ids = torch.cat([token_ids, likeliest], dim=1)
    return token_ids, shifted.gather(1, token_ids) - log_total


def _as_integers(weights: Tensor) -> Tensor:
    return (weights * _ONE).round().long()
