"""Bounded queues: work is admitted by its cost, or refused at once with a time to come back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tandem_core.errors import Full, Overloaded

# No request counts for more of the limit, so that the largest gets in and leaves room for others.
_LARGEST_SHARE = 0.3
_RETRY_AFTER_S = (0.25, 30.0)
_SMOOTHING = 0.1


class AdmissionLimit:
    def __init__(self, limit: int, what: str, flag: str) -> None:
        """`what` is what is counted and where, such as "tiles queued in the encoder"."""
        self.used = 0
        self._limit = limit
        self._what = what
        self._flag = flag
        self._usual_stay_s = 1.0

    def check(self, cost: int) -> None:
        """Raises unless there is room."""
        if (excess := self.used + self._counted(cost) - self._limit) > 0:
            # All that is here now leaves in about one stay, so the excess does in its share of one.
            least, most = _RETRY_AFTER_S
            wait_s = min(max(least, self._usual_stay_s * excess / self.used), most)
            raise (Full if self.used >= self._limit else Overloaded)(
                f"The server is busy, with {self.used:,} {self._what} and a limit of "
                f"{self._limit:,} ({self._flag}). Try again in {wait_s:.1f} s.",
                retry_after_s=wait_s,
            )

    @contextmanager
    def holding(self, cost: int, *, is_admitted: bool = False) -> Iterator[None]:
        """A request that another replica admitted is never refused: its answer may have begun."""
        if not is_admitted:
            self.check(cost)
        began_at = time.monotonic()
        self.used += self._counted(cost)
        try:
            yield
        finally:
            self.used -= self._counted(cost)
            self._usual_stay_s += _SMOOTHING * (time.monotonic() - began_at - self._usual_stay_s)

    def _counted(self, cost: int) -> int:
        return min(cost, max(1, int(self._limit * _LARGEST_SHARE)))
