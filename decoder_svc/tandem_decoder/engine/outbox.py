"""Buffers the calls that the engine's thread makes to the event loop."""

from collections.abc import Callable

Call = Callable[[], None]

# To a reader, text that arrives this often looks as smooth as text that arrives token by token.
_MAX_WAIT_S = 0.05


class Outbox:
    """Groups the tokens of fast steps, because each message costs CPU time in three processes."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._calls: list[Call] = []
        self._is_urgent = False
        self._steps, self._waited_s, self._last_step_s = 0, 0.0, 0.0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def put(self, call: Call, *, can_wait: bool = False) -> None:
        self._calls.append(call)
        if not can_wait:
            self._is_urgent = True

    def record_step(self, seconds: float) -> None:
        self._steps += 1
        self._waited_s += seconds
        self._last_step_s = seconds

    @property
    def is_due(self) -> bool:
        """True if the calls must be sent now. Assumes the next step is as slow as the last."""
        return (
            self._is_urgent
            or self._steps >= self._max_steps
            or self._waited_s + self._last_step_s > _MAX_WAIT_S
        )

    def take(self) -> list[Call]:
        calls, self._calls = self._calls, []
        self._is_urgent, self._steps, self._waited_s = False, 0, 0.0
        return calls
