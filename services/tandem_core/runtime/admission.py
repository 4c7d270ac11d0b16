"""A limit on queued work. A request is admitted by its cost, or refused with a Retry-After."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tandem_core.errors import Full, Overloaded

# One request counts for at most this share of the limit. So even a very large request can be
# admitted, and it leaves room for others.
_LARGEST_SHARE = 0.3
# Any client can say that it resumes an answer, so such requests pass the limit only this far.
_RESUMED_FACTOR = 2
_MIN_RETRY_AFTER_S, _MAX_RETRY_AFTER_S = 0.25, 30.0
_SMOOTHING = 0.1  # The weight of the latest request in the mean service time.


class AdmissionLimit:
    """One tenant may fill the limit. Each other tenant is then still admitted up to an equal share.

    So the total can pass the limit, until the first tenant's requests have left the queue.
    """

    def __init__(self, limit: int, what: str, flag: str) -> None:
        """`what` names the unit in error messages, such as "tiles queued"."""
        self.used = 0
        self._used_by: Counter[bytes] = Counter()
        self._limit = limit
        self._what = what
        self._flag = flag
        self._mean_service_s = 1.0

    def check(self, cost: int, tenant: bytes = b"", *, is_resumed: bool = False) -> None:
        """Raises Overloaded if `cost` does not fit."""
        limit = self._limit * _RESUMED_FACTOR if is_resumed else self._limit
        excess = self.used + self._counted(cost) - limit
        if excess > 0 and not self._is_within_share(cost, tenant):
            # Estimate Retry-After: the whole queue drains in about the mean service time.
            estimate_s = self._mean_service_s * excess / self.used
            wait_s = min(max(_MIN_RETRY_AFTER_S, estimate_s), _MAX_RETRY_AFTER_S)
            is_full = self.used >= self._limit and not self._is_within_share(1, tenant)
            kind = Full if is_full else Overloaded
            raise kind(
                f"The server is busy, with {self.used:,} {self._what} and a limit of "
                f"{self._limit:,} ({self._flag}). Try again in {wait_s:.1f} s.",
                retry_after_s=wait_s,
            )

    @contextmanager
    def holding(
        self, cost: int, *, is_admitted: bool = False, is_resumed: bool = False, tenant: bytes = b""
    ) -> Iterator[None]:
        """A request that its gateway admitted before is never refused: its answer has begun."""
        if is_resumed or not is_admitted:
            self.check(cost, tenant, is_resumed=is_resumed)
        began_at = time.monotonic()
        self.used += self._counted(cost)
        self._used_by[tenant] += self._counted(cost)
        try:
            yield
        finally:
            self.used -= self._counted(cost)
            self._used_by[tenant] -= self._counted(cost)
            if not self._used_by[tenant]:
                del self._used_by[tenant]
            service_s = time.monotonic() - began_at
            self._mean_service_s += _SMOOTHING * (service_s - self._mean_service_s)

    def _is_within_share(self, cost: int, tenant: bytes) -> bool:
        """A tenant's first request is always within its share."""
        others = [used for each, used in self._used_by.items() if used and each != tenant]
        own = self.used - sum(others)
        return not own or own + self._counted(cost) <= self._limit / (len(others) + 1)

    def _counted(self, cost: int) -> int:
        return min(cost, max(1, int(self._limit * _LARGEST_SHARE)))
