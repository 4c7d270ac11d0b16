"""How many requests to have under way."""

_FIRST_LIMIT = 4


class ConcurrencyLimit:
    """Keeps the server's queue short enough that waiting in it does not use up a deadline.

    As in TCP, the limit doubles with each round of answers until the first refusal or timeout.
    Then it is halved, and grows by one a round.
    """

    def __init__(self, most: int, timeout_s: float) -> None:
        self._most = most
        self._timeout_s = timeout_s
        self._limit: float = min(most, _FIRST_LIMIT)
        self._is_wary = False

    @property
    def limit(self) -> int:
        return int(self._limit)

    def answered(self, after_s: float) -> None:
        if after_s < self._timeout_s / 4:
            step = 1 / self._limit if self._is_wary else 1
            self._limit = min(self._most, self._limit + step)
        elif after_s > self._timeout_s / 2:
            self._limit = max(1, self._limit - 1)

    def back_off(self, crowd: int) -> None:
        """By the crowd that a request was sent into, so that one burst halves the limit once."""
        self._is_wary = True
        self._limit = max(1, min(self._limit, crowd // 2))
