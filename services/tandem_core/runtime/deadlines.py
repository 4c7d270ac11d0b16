"""When a caller stops waiting."""

import math
import time
from dataclasses import dataclass
from typing import Self

_LONGEST_S = 1e8  # gRPC takes a deadline that overflows its clock for one that has passed.


@dataclass(frozen=True, slots=True)
class Deadline:
    at: float = math.inf

    @classmethod
    def after(cls, seconds: float | None) -> Self:
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def remaining_s(self) -> float:
        return max(self.at - time.monotonic(), 0)

    @property
    def timeout(self) -> float | None:
        """As a gRPC call takes it."""
        return None if self.remaining_s > _LONGEST_S else self.remaining_s


NEVER = Deadline()
