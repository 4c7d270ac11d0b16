"""How much work a decoder takes at once. A limit without a flag follows from the machine."""

from dataclasses import dataclass
from typing import Self

from tandem_core.contract import GB
from tandem_decoder.settings import Settings

_FEWEST_SEQUENCES = 64
_MOST_SEQUENCES = 256  # The largest batch that has a CUDA graph.
# About 4,000 tokens of a 7B model's KV cache. A larger batch would often be preempted.
_GPU_BYTES_PER_SEQUENCE = GB // 4
_QUEUED_REQUESTS_PER_SEQUENCE = 4
_QUEUED_TOKENS_PER_SEQUENCE = 2048
_HOST_MEMORY_SHARE_FOR_EMBEDDINGS = 1 / 16


@dataclass(frozen=True, slots=True)
class Limits:
    sequences: int
    queued_requests: int
    queued_tokens: int
    embedding_bytes: int

    @classmethod
    def of(cls, settings: Settings, host_bytes: int, gpu_bytes: int) -> Self:
        """`gpu_bytes` is the memory of all the decoder's GPUs together, or 0 on a CPU."""
        that_fit = min(gpu_bytes // _GPU_BYTES_PER_SEQUENCE, _MOST_SEQUENCES)
        sequences = settings.max_num_seqs or max(that_fit, _FEWEST_SEQUENCES)
        batch = max(sequences, _FEWEST_SEQUENCES)
        embedding_bytes = max(
            min(GB, host_bytes / 4), host_bytes * _HOST_MEMORY_SHARE_FOR_EMBEDDINGS
        )
        if settings.embedding_budget_gb is not None:
            embedding_bytes = settings.embedding_budget_gb * GB
        return cls(
            sequences,
            settings.max_queued_requests or _QUEUED_REQUESTS_PER_SEQUENCE * batch,
            settings.max_queued_tokens or _QUEUED_TOKENS_PER_SEQUENCE * batch,
            int(embedding_bytes),
        )

    def describe(self) -> str:
        return (
            f"{self.sequences} requests in a step, {self.queued_requests} requests and "
            f"{self.queued_tokens:,} tokens in the queue, and "
            f"{self.embedding_bytes / GB:.3g} GB of embeddings"
        )
