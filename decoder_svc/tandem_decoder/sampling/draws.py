"""What both samplers take and return."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem_compute import devices
from tandem_core.errors import TandemError
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.scheduling.sequence import Sequence

Outcome = GeneratedToken | TandemError

# Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(slots=True, eq=False)
class Draw:
    """Everything that a request's next token depends on, except the logits."""

    sampling: Sampling
    choice: int  # Which of the request's `n` choices this is.
    sequence: Sequence
    allowed: NDArray[np.bool_] | None = None  # A grammar's mask over the vocabulary.

    @property
    def is_greedy(self) -> bool:
        # Some checkpoints ask for greedy sampling with top_k 1. That needs no sorting either.
        return self.sampling.temperature < _GREEDY_BELOW or self.sampling.top_k == 1

    @property
    def seed(self) -> int:
        return int(self.sampling.seed % 2**64)

    @property
    def repetition_penalty(self) -> float:
        return self.sampling.repetition_penalty or 1

    def biases(self) -> dict[int, float]:
        """What logit_bias and min_tokens add to each token's logit."""
        biases = dict(self.sampling.logit_bias)
        if self.sequence.num_output_tokens < self.sampling.min_tokens:
            biases |= dict.fromkeys(self.sampling.stop_token_ids, -math.inf)
        return biases


@dataclass(frozen=True, slots=True)
class Sampled:
    """A sampler's result, which a GPU may still be computing."""

    wait: Callable[[], list[Outcome]]
    on_gpu: Tensor | None = None  # The token ids. The next step can use them without waiting.

    @classmethod
    def nothing(cls, device: torch.device) -> Self:
        """For a step without logits, which the engine must wait for too.

        Otherwise it would launch all chunks of a long prompt at once. New requests and cancels
        would then wait for all of them, and the watchdog would see no progress.
        """
        wait_for_step = devices.record_event(device)

        def wait() -> list[Outcome]:
            wait_for_step()
            return []

        return cls(wait)


Sampler = Callable[[Tensor, list[Draw]], Sampled]  # Takes one row of logits for each draw.


class NotFinite(TandemError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits for this request are NaN or infinite. If it runs in float16, it "
            "has overflowed: use --dtype bfloat16 or float32."
        )
