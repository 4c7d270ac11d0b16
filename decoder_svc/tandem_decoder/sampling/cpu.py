"""The CPU sampler. It keeps no state, so any replica can continue a request."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.scheduling.sequence import Sequence

Scores = NDArray[np.floating]
Outcome = GeneratedToken | TandemError

# Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-5
_NO_TOKENS = np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class Draw:
    """Everything that the next token depends on, except the logits."""

    sampling: Sampling
    choice: int  # Which of the request's `n` choices this is.
    sequence: Sequence
    allowed: NDArray[np.bool_] | None = None  # A grammar's mask over the vocabulary.

    @property
    def is_greedy(self) -> bool:
        # Some checkpoints ask for greedy sampling with top_k 1. That needs no sorting either.
        return self.sampling.temperature < _GREEDY_BELOW or self.sampling.top_k == 1

    def uniform(self) -> float:
        key = [self.sampling.seed % 2**64, self.choice, self.sequence.num_output_tokens]
        return np.random.default_rng(key).random()

    def seen_tokens(self) -> NDArray[np.int64]:
        """The tokens that repetition_penalty applies to."""
        if self.sampling.repetition_penalty in (0, 1):
            return _NO_TOKENS
        return self.sequence.unique_token_ids()

    def offsets(self) -> dict[int, float]:
        """What logit_bias, the additive penalties and min_tokens add to each token's logit."""
        sampling, sequence = self.sampling, self.sequence
        offsets = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token_id, times in Counter(sequence.token_ids[len(sequence.prompt) :]).items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * times
                offsets[token_id] = offsets.get(token_id, 0) - penalty
        if sequence.num_output_tokens < sampling.min_tokens:
            offsets |= dict.fromkeys(sampling.stop_token_ids, -math.inf)
        return offsets


class NotFinite(TandemError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits for this request are NaN or infinite. If it runs in float16, it "
            "has overflowed: use --dtype bfloat16 or float32."
        )


def sample_all(logits: Tensor, draws: Iterable[Draw]) -> list[Outcome]:
    return [
        sample(row, draw) if np.isfinite(row).all() else NotFinite()
        for row, draw in zip(logits.numpy(), draws, strict=True)
    ]


def sample(logits: Scores, draw: Draw) -> GeneratedToken:
    sampling, scores = draw.sampling, _adjusted(logits, draw)
    if draw.is_greedy:
        token = GeneratedToken(token_id=int(scores.argmax()))
    else:
        cumulative = np.cumsum(_weights(scores, sampling))
        chosen = np.searchsorted(cumulative, draw.uniform() * cumulative[-1], side="right")
        token = GeneratedToken(token_id=int(chosen))

    if sampling.HasField("top_logprobs"):
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        token.logprob = logprobs[token.token_id]
        for likely in _top_indices(logprobs, sampling.top_logprobs):
            token.top_logprobs.add(token_id=int(likely), logprob=logprobs[likely])
    return token


def _adjusted(logits: Scores, draw: Draw) -> Scores:
    seen, offsets = draw.seen_tokens(), draw.offsets()
    if len(seen) == 0 and not offsets and draw.allowed is None:
        return logits
    scores = logits.copy()
    if len(seen):
        penalty = draw.sampling.repetition_penalty
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if offsets:
        scores[list(offsets)] += list(offsets.values())
    if draw.allowed is not None:
        scores[~draw.allowed] = -np.inf
    return scores


def _weights(scores: Scores, sampling: Sampling) -> Scores:
    """Unnormalised probabilities, after top_k, top_p and min_p in that order."""
    weights: Scores = np.exp((scores.astype(np.float64) - scores.max()) / sampling.temperature)
    if sampling.top_k > 0:
        weights = _keep_only(weights, _top_indices(scores, sampling.top_k))
    if sampling.HasField("top_p") and sampling.top_p < 1:
        cumulative = np.cumsum(np.sort(weights)[::-1])
        count = int(np.searchsorted(cumulative, sampling.top_p * cumulative[-1])) + 1
        weights = _keep_only(weights, _top_indices(scores, count))
    weights[weights < sampling.min_p] = 0  # The likeliest token's weight is 1.
    return weights


def _keep_only(weights: Scores, kept: NDArray[np.intp]) -> Scores:
    result = np.zeros_like(weights)
    result[kept] = weights[kept]
    return result


def _top_indices(values: Scores, count: int) -> NDArray[np.intp]:
    """Largest value first. Ties go to the lower index, as in argmax."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]
