"""A limit on queued work. A request is admitted by its cost, or refused with a Retry-After."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tandem_core.errors import Full, Overloaded

# One request counts for at most this share of the limit. So even a very large request can be
# admitted, and it leaves room for others.
_LARGEST_SHARE = 0.3
_MIN_RETRY_AFTER_S, _MAX_RETRY_AFTER_S = 0.25, 30.0
_SMOOTHING = 0.1  # The weight of the latest request in the mean service time.


class AdmissionLimit:
    def __init__(self, limit: int, what: str, flag: str) -> None:
        """`what` names the unit in error messages, such as "tiles queued"."""
        self.used = 0
        self._limit = limit
        self._what = what
        self._flag = flag
        self._mean_service_s = 1.0

    def check(self, cost: int) -> None:
        """Raises Overloaded if `cost` does not fit."""
        if (excess := self.used + self._counted(cost) - self._limit) > 0:
            # Estimate Retry-After: the whole queue drains in about the mean service time.
            estimate_s = self._mean_service_s * excess / self.used
            wait_s = min(max(_MIN_RETRY_AFTER_S, estimate_s), _MAX_RETRY_AFTER_S)
            kind = Full if self.used >= self._limit else Overloaded
            raise kind(
                f"The server is busy, with {self.used:,} {self._what} and a limit of "
                f"{self._limit:,} ({self._flag}). Try again in {wait_s:.1f} s.",
                retry_after_s=wait_s,
            )

    @contextmanager
    def holding(self, cost: int, *, is_admitted: bool = False) -> Iterator[None]:
        """A request that was admitted before is never refused: its answer may have begun."""
        if not is_admitted:
            self.check(cost)
        began_at = time.monotonic()
        self.used += self._counted(cost)
        try:
            yield
        finally:
            self.used -= self._counted(cost)
            service_s = time.monotonic() - began_at
            self._mean_service_s += _SMOOTHING * (service_s - self._mean_service_s)

    def _counted(self, cost: int) -> int:
        return min(cost, max(1, int(self._limit * _LARGEST_SHARE)))
