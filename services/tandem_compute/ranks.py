"""The tensor-parallel group, and the collectives that model code uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """A group that does not communicate, for a single rank or for a dry run of any rank.

    distributed.py has the subclass that does communicate.
    """

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`. It may overwrite `x`."""
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Concatenates the ranks' columns. `widths` has each rank's column count."""
        return x

    def minimum(self, count: int) -> int:
        """Returns the minimum of every rank's `count`."""
        return count

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns rank 0's message on every rank."""
        return message
