"""Adapts the number of requests in flight to the speed of the server."""

_INITIAL_LIMIT = 4


class ConcurrencyLimit:
    """Keeps the server's queue short enough that requests do not time out while they wait in it.

    This is TCP's congestion control. In slow start, the limit doubles with each round of answers.
    An overload or a timeout halves it, and from then on it grows by one in each round.
    """

    def __init__(self, maximum: int, timeout_s: float) -> None:
        self._maximum = maximum
        self._timeout_s = timeout_s
        self._limit: float = min(maximum, _INITIAL_LIMIT)
        self._is_slow_start = True

    @property
    def limit(self) -> int:
        return int(self._limit)

    def on_answer(self, latency_s: float) -> None:
        if latency_s < self._timeout_s / 4:
            step = 1 if self._is_slow_start else 1 / self._limit
            self._limit = min(self._maximum, self._limit + step)
        elif latency_s > self._timeout_s / 2:
            self._limit = max(1, self._limit - 1)

    def halve(self, in_flight_when_sent: int) -> None:
        """Uses the count from when the request was sent, so a burst of errors halves only once."""
        self._is_slow_start = False
        self._limit = max(1, min(self._limit, in_flight_when_sent // 2))
