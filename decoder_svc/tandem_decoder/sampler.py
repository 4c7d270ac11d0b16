"""Choosing a token from one row of logits. It keeps no state, so any replica can take over."""

import numpy as np
from numpy.typing import NDArray

from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.sequence import Sequence

Scores = NDArray[np.floating]

# Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-5


def sample(
    logits: Scores,
    sampling: Sampling,
    choice: int,
    sequence: Sequence,
    allowed: NDArray[np.bool_] | None = None,
) -> GeneratedToken:
    if not np.isfinite(logits).all():
        raise TandemError("The model's logits for this request are NaN or infinite.")
    scores = _adjusted(logits, sampling, sequence)
    if allowed is not None:
        scores[~allowed] = -np.inf
    if sampling.temperature < _GREEDY_BELOW:
        token = GeneratedToken(token_id=int(scores.argmax()))
    else:
        draws = np.random.default_rng([sampling.seed % 2**64, choice, sequence.answer_length])
        token = GeneratedToken(token_id=_draw(_weights(scores, sampling), draws.random()))

    if sampling.HasField("top_logprobs"):
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        token.logprob = logprobs[token.token_id]
        for likely in _best(logprobs, sampling.top_logprobs):
            token.top_logprobs.add(token_id=int(likely), logprob=logprobs[likely])
    return token


def _adjusted(logits: Scores, sampling: Sampling, sequence: Sequence) -> Scores:
    scores = logits.copy()
    if sampling.HasField("repetition_penalty") and (penalty := sampling.repetition_penalty) != 1:
        seen = np.unique(sequence.token_ids)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.answer_length:
        said, times = np.unique(sequence.token_ids[len(sequence.prompt) :], return_counts=True)
        scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * times
    for token_id, bias in sampling.logit_bias.items():
        scores[token_id] += bias
    if sequence.answer_length < sampling.min_tokens:
        scores[list(sampling.stop_token_ids)] = -np.inf
    return scores


def _weights(scores: Scores, sampling: Sampling) -> Scores:
    """Unnormalised probabilities, after top_k, top_p and min_p in that order."""
    weights: Scores = np.exp((scores.astype(np.float64) - scores.max()) / sampling.temperature)
    if sampling.top_k > 0:
        weights = _only(weights, _best(weights, sampling.top_k))
    if sampling.HasField("top_p") and sampling.top_p < 1:
        running = np.cumsum(np.sort(weights)[::-1])
        count = int(np.searchsorted(running, sampling.top_p * running[-1])) + 1
        weights = _only(weights, _best(weights, count))
    weights[weights < sampling.min_p] = 0  # The likeliest token's weight is 1.
    return weights


def _only(weights: Scores, kept: NDArray[np.intp]) -> Scores:
    result = np.zeros_like(weights)
    result[kept] = weights[kept]
    return result


def _best(values: Scores, count: int) -> NDArray[np.intp]:
    """Where the largest values are, largest first. Ties go to the lower index, as in argmax."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _draw(weights: Scores, uniform: float) -> int:
    running = np.cumsum(weights)
    return int(np.searchsorted(running, uniform * running[-1], side="right"))
