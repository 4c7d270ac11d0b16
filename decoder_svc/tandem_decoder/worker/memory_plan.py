"""Sizes the KV cache from the memory that the weights leave. One full context must fit in it."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Self

from tandem_core.contract import BLOCK_TOKENS, GB
from tandem_core.errors import StartupError

_DEFAULT_CPU_CACHE_BYTES = 2 * GB
# Of what the weights leave. The other tiers often run in the same container.
_DEFAULT_CPU_CACHE_SHARE = 1 / 3
_DEFAULT_STATE_SHARE = 1 / 3
_FEWEST_STATE_SLOTS = 4
# One for the running sequence, and those that its prompt usually saves.
_STATE_SLOTS_PER_SEQUENCE = 4
_GPU_FLAGS = "--tensor-parallel-size or --gpu-memory-utilization"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """What one rank needs. In the methods, `available` is the bytes for weights and KV cache."""

    weight_bytes: int
    token_bytes: int  # The KV cache of one token.
    max_model_len: int
    is_cache_int8: bool
    may_shorten: bool = False  # Whether the context may be cut to the size of the KV cache.
    slot_bytes: int = 0  # One state of all recurrent layers. 0 if the model has none.
    state_slots: int = 0

    @property
    def state_bytes(self) -> int:
        return self.state_slots * self.slot_bytes

    @property
    def context_bytes(self) -> int:
        return math.ceil(self.max_model_len / BLOCK_TOKENS) * BLOCK_TOKENS * self.token_bytes

    def with_state_cache(
        self,
        available: int,
        sequences: int,
        state_cache_gb: float | None,
        kv_cache_gb: float | None,
        *,
        is_gpu: bool,
    ) -> Self:
        """Sizes the state cache. Call this before sizing the KV cache, which takes the rest."""
        if not self.slot_bytes or (left := available - self.weight_bytes) <= 0:
            return self
        fewest = _FEWEST_STATE_SLOTS * self.slot_bytes
        if state_cache_gb is None:
            for_kv = (kv_cache_gb or 0) * GB or (0 if self.may_shorten else self.context_bytes)
            size = min(
                left * _DEFAULT_STATE_SHARE,
                left - for_kv,
                math.inf if is_gpu else _DEFAULT_CPU_CACHE_BYTES,
                _STATE_SLOTS_PER_SEQUENCE * sequences * self.slot_bytes,
            )
            size = max(size, fewest)
        elif (size := state_cache_gb * GB) < fewest:
            raise StartupError(
                f"One state of this model takes {_format_bytes(self.slot_bytes)}, and the decoder "
                f"needs {_FEWEST_STATE_SLOTS}. Raise --state-cache-gb to {fewest / GB * 1.01:.3g}."
            )
        if size >= left:
            remedy = f"Raise {_GPU_FLAGS}" if is_gpu else "Use a machine with more memory"
            raise StartupError(
                f"The state cache takes {_format_bytes(int(size))}, and the weights leave "
                f"{_format_bytes(left)}. {remedy if size == fewest else 'Lower --state-cache-gb'}."
            )
        return replace(self, state_slots=int(size // self.slot_bytes))

    def blocks_on_cpu(
        self, available: int, kv_cache_gb: float | None, fraction: float | None = None
    ) -> int:
        """`kv_cache_gb` may exceed what is available, because unused blocks take no memory."""
        if self.weight_bytes > available:
            raise self._weights_too_large(available, "Use a machine with more memory")
        if kv_cache_gb is not None:
            return self._blocks_from_flag(kv_cache_gb)
        left = available - self.weight_bytes - self.state_bytes
        if fraction:
            return self._blocks(int(left * fraction), ["raise --kv-cache-fraction"])
        default = min(_DEFAULT_CPU_CACHE_BYTES, int(left * _DEFAULT_CPU_CACHE_SHARE))
        return self._blocks(max(default, min(self.context_bytes, left)), [])

    def blocks_on_gpu(
        self,
        available: int,
        kv_cache_gb: float | None,
        uncertain: int = 0,
        fraction: float | None = None,
    ) -> int:
        """By default, the cache takes all the memory that the weights leave.

        `available` may be `uncertain` bytes too high. Errors suggest limits that allow for this.
        """
        left = available - self.weight_bytes - self.state_bytes
        if left <= 0:
            raise self._weights_too_large(available, f"Raise {_GPU_FLAGS}")
        if kv_cache_gb is None:
            share, flag = (fraction, "--kv-cache-fraction, ") if fraction else (1, "")
            uncertain = int(share * min(uncertain, left // 2))
            return self._blocks(int(share * left), [f"raise {flag}{_GPU_FLAGS}"], uncertain)
        if kv_cache_gb * GB > left:
            raise StartupError(
                f"--kv-cache-gb is {kv_cache_gb:g}, but the weights and a step's working memory "
                f"leave {_format_bytes(left)}. Lower it, leave it out, or raise {_GPU_FLAGS}."
            )
        return self._blocks_from_flag(kv_cache_gb)

    def fitted_to(self, blocks: int) -> Self:
        """Shortens a context that does not fit in a KV cache of this size."""
        if (tokens := blocks * BLOCK_TOKENS) >= self.max_model_len:
            return self
        log.warning(
            "The context is %s tokens, the longest that fits. The model's own %s would need a KV "
            "cache of %s",
            f"{tokens:,}",
            f"{self.max_model_len:,}",
            _format_bytes(self.context_bytes),
        )
        return replace(self, max_model_len=tokens)

    def describe(self, blocks: int) -> str:
        tokens = blocks * BLOCK_TOKENS
        count = tokens // self.max_model_len
        requests = "1 request" if count == 1 else f"{count:,} requests"
        states = f", {self.state_slots} states in {_format_bytes(self.state_bytes)}"
        return (
            f"{_format_bytes(self.weight_bytes)} of weights{states if self.state_slots else ''} "
            "and a KV cache of "
            f"{_format_bytes(tokens * self.token_bytes)}. That holds {tokens:,} tokens, or "
            f"{requests} at the full context of {self.max_model_len:,}"
        )

    def _blocks_from_flag(self, kv_cache_gb: float) -> int:
        needed = f"{self.context_bytes / GB * 1.01:.3g}"
        return self._blocks(int(kv_cache_gb * GB), [f"raise --kv-cache-gb to {needed}"])

    def _blocks(self, size: int, remedies: list[str], uncertain: int = 0) -> int:
        blocks = size // (BLOCK_TOKENS * self.token_bytes)
        if (tokens := blocks * BLOCK_TOKENS) >= self.max_model_len or (self.may_shorten and blocks):
            return blocks
        safe_length = (size - uncertain) // (BLOCK_TOKENS * self.token_bytes) * BLOCK_TOKENS
        if safe_length > 0:
            remedies.insert(0, f"lower --max-model-len to {safe_length}")
        if self.state_slots > _FEWEST_STATE_SLOTS:
            remedies.append("lower --state-cache-gb")
        if not self.is_cache_int8:
            remedies.append("store it in 8 bits with --kv-cache-dtype int8")
        raise StartupError(
            f"Beside {_format_bytes(self.weight_bytes)} of weights, a KV cache of "
            f"{_format_bytes(size)} holds {tokens:,} tokens. One context of {self.max_model_len:,} "
            f"needs {_format_bytes(self.context_bytes)}. To fit, {', or '.join(remedies)}."
        )

    def _weights_too_large(self, available: int, remedy: str) -> StartupError:
        return StartupError(
            f"The decoder's weights take {_format_bytes(self.weight_bytes)}, and there is room for "
            f"{_format_bytes(max(available, 0))}. {remedy}, or take a smaller or a quantised "
            "checkpoint."
        )


def _format_bytes(size: int) -> str:
    return f"{size / GB:.2f} GB" if size >= GB / 10 else f"{size / 1e6:.3g} MB"
