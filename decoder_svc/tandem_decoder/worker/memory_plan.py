"""What the weights leave for the KV cache, and whether a whole context fits in that."""

from dataclasses import dataclass

from tandem_core.contract import BLOCK_TOKENS, GB
from tandem_core.errors import StartupError

_USUAL_CPU_CACHE_BYTES = 2 * GB


@dataclass(frozen=True, slots=True)
class Needs:
    """Of one rank."""

    weight_bytes: int
    token_bytes: int
    max_model_len: int
    is_cache_narrow: bool

    @property
    def context_bytes(self) -> int:
        return -(-self.max_model_len // BLOCK_TOKENS) * BLOCK_TOKENS * self.token_bytes

    def blocks_on_cpu(self, room: int, asked_gb: float | None) -> int:
        """`room` is for weights and cache. Memory is taken only as the cache fills."""
        if self.weight_bytes > room:
            raise self._too_heavy(room, "Use a machine with more memory")
        if asked_gb is not None:
            return self._asked(asked_gb)
        size = min(self.context_bytes, room - self.weight_bytes)
        return self._blocks(max(size, _USUAL_CPU_CACHE_BYTES), [])

    def blocks_on_gpu(self, room: int, asked_gb: float | None, doubt: int = 0) -> int:
        """`room` is for weights and cache, which takes all that is left.

        Up to `doubt` of it may yet turn out to be taken, so no remedy counts on that.
        """
        more = ["raise --tensor-parallel-size or --gpu-memory-utilization"]
        if (left := room - self.weight_bytes) <= 0:
            raise self._too_heavy(room, more[0].replace("raise", "Raise"))
        if asked_gb is None:
            return self._blocks(left, more, min(doubt, left // 2))
        if asked_gb * GB > left:
            raise StartupError(
                f"--kv-cache-gb is {asked_gb:g}, but the weights and a step's working memory leave "
                f"{amount(left)}. Lower it, leave it out, or {more[0]}."
            )
        return self._asked(asked_gb)

    def described(self, blocks: int) -> str:
        tokens = blocks * BLOCK_TOKENS
        requests = tokens // self.max_model_len
        return (
            f"{amount(self.weight_bytes)} of weights and a KV cache of "
            f"{amount(tokens * self.token_bytes)}. That holds {tokens:,} tokens, or {requests:,} "
            f"request{'s' * (requests != 1)} at the full context of {self.max_model_len:,}"
        )

    def _asked(self, gigabytes: float) -> int:
        needed = f"{self.context_bytes / GB * 1.01:.3g}"
        return self._blocks(int(gigabytes * GB), [f"raise --kv-cache-gb to {needed}"])

    def _blocks(self, size: int, ways_to_more: list[str], doubt: int = 0) -> int:
        blocks = size // (BLOCK_TOKENS * self.token_bytes)
        if (tokens := blocks * BLOCK_TOKENS) >= self.max_model_len:
            return blocks
        sure = (size - doubt) // (BLOCK_TOKENS * self.token_bytes) * BLOCK_TOKENS
        remedies = [f"lower --max-model-len to {sure}"] * (sure > 0) + ways_to_more
        remedies += ["store it in 8 bits with --kv-cache-dtype int8"] * (not self.is_cache_narrow)
        raise StartupError(
            f"Beside {amount(self.weight_bytes)} of weights, a KV cache of {amount(size)} holds "
            f"{tokens:,} tokens. One context of {self.max_model_len:,} needs "
            f"{amount(self.context_bytes)}. To fit, {', or '.join(remedies)}."
        )

    def _too_heavy(self, room: int, remedy: str) -> StartupError:
        return StartupError(
            f"The decoder's weights take {amount(self.weight_bytes)}, and there is room for "
            f"{amount(max(room, 0))}. {remedy}, or take a smaller or a quantised checkpoint."
        )


def amount(size: int) -> str:
    return f"{size / GB:.2f} GB" if size >= GB / 10 else f"{size / 1e6:.3g} MB"
