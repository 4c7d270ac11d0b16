"""The CPU sampler. It keeps no state, so any replica can continue a request."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.sampling.draws import Draw, NotFinite, Outcome, Sampled

Scores = NDArray[np.floating]


def sample_all(logits: Tensor, draws: Iterable[Draw]) -> Sampled:
    outcomes = [_sample(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    return Sampled(lambda: outcomes)


def _sample(logits: Scores, draw: Draw) -> Outcome:
    sampling, likeliest = draw.sampling, int(logits.argmax())  # argmax finds any NaN too.
    if not (math.isfinite(logits[likeliest]) and math.isfinite(logits[logits.argmin()])):
        return NotFinite()
    scores = _adjusted(logits, draw)
    if draw.is_greedy:
        token = GeneratedToken(token_id=likeliest if scores is logits else int(scores.argmax()))
    else:
        key = [draw.seed, draw.choice, draw.sequence.num_output_tokens]
        uniform = np.random.default_rng(key).random()
        token = GeneratedToken(token_id=_choose(scores, sampling, uniform))

    if sampling.HasField("top_logprobs"):
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        token.logprob = logprobs[token.token_id]
        for likely in _top_indices(logprobs, sampling.top_logprobs):
            token.top_logprobs.add(token_id=int(likely), logprob=logprobs[likely])
    return token


def _adjusted(logits: Scores, draw: Draw) -> Scores:
    sampling, sequence, offsets = draw.sampling, draw.sequence, draw.biases()
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token_id, times in Counter(sequence.token_ids[len(sequence.prompt) :]).items():
            penalty = sampling.presence_penalty + sampling.frequency_penalty * times
            offsets[token_id] = offsets.get(token_id, 0) - penalty
    if draw.repetition_penalty == 1 and not offsets and draw.allowed is None:
        return logits
    scores = logits.copy()
    if (penalty := draw.repetition_penalty) != 1:
        seen = sequence.unique_token_ids()
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if offsets:
        scores[list(offsets)] += list(offsets.values())
    if draw.allowed is not None:
        scores[~draw.allowed] = -np.inf
    return scores


def _choose(scores: Scores, sampling: Sampling, uniform: float) -> int:
    """Applies top_k, top_p and min_p in that order, and then draws a token.

    Each filter shortens the arrays, because a pass over a large vocabulary takes long.
    """
    filters = []
    if sampling.top_k > 0:
        filters.append(_top_set(scores, sampling.top_k))
        scores = scores[filters[-1]]
    weights = scores.astype(np.float64)
    weights -= scores.max()
    weights /= sampling.temperature
    np.exp(weights, out=weights)
    if sampling.HasField("top_p") and sampling.top_p < 1:
        cumulative = np.cumsum(np.sort(weights)[::-1])
        count = int(np.searchsorted(cumulative, sampling.top_p * cumulative[-1])) + 1
        filters.append(_top_set(scores, count))
        weights = weights[filters[-1]]
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0  # The likeliest token's weight is 1.
    cumulative = np.cumsum(weights)
    chosen = np.searchsorted(cumulative, uniform * cumulative[-1], side="right")
    for kept in reversed(filters):
        chosen = kept[chosen]
    return int(chosen)


def _top_set(values: Scores, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, in rising order. Ties go to the lower index."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    least = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= least)
    if surplus := len(indices) - count:
        indices = np.delete(indices, np.flatnonzero(values[indices] == least)[-surplus:])
    return indices


def _top_indices(values: Scores, count: int) -> NDArray[np.intp]:
    """Largest value first. Ties go to the lower index, as in argmax."""
    indices = _top_set(values, count)
    return indices[np.argsort(-values[indices], kind="stable")]
