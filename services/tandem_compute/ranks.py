"""The processes that share one model, as one of them sees the group."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """As it is, this serves a lone rank, and the rehearsal of any. distributed.py connects them."""

    rank: int = 0
    size: int = 1

    def sum(self, x: Tensor) -> Tensor:
        """Every rank gets the sum of all their `x`, which may be overwritten."""
        return x

    def joined(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All ranks' columns side by side. `widths` says how many each has."""
        return x

    def least(self, count: int) -> int:
        return count

    def share(self, message: bytes = b"") -> bytes:
        """Every rank gets the first rank's message."""
        return message
