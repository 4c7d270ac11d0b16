"""Deadlines and time limits."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from tandem_core.errors import DeadlineExceeded

_LONGEST_S = 1e8  # A longer timeout overflows gRPC's clock, and the call fails at once.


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
        """The `timeout` argument for a gRPC call."""
        return None if self.remaining_s > _LONGEST_S else self.remaining_s


NEVER = Deadline()


@asynccontextmanager
async def time_limit(seconds: float, problem: str) -> AsyncIterator[None]:
    """`problem` starts the error message, as in "The caller sent no chunk"."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"{problem} for {seconds:g} s.") from None
