"""Calls that the engine's thread leaves for the event loop, and when to hand them over."""

from collections.abc import Callable

Call = Callable[[], None]

# Text that is renewed this often looks as smooth as text that comes token by token.
LONGEST_WAIT_S = 0.05


class Outbox:
    """Each message costs three processes some Python, so the tokens of quick steps go together."""

    def __init__(self, most_steps: int) -> None:
        self._most_steps = most_steps
        self._calls: list[Call] = []
        self._is_urgent = False
        self._steps, self._waited_s, self._last_step_s = 0, 0.0, 0.0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def put(self, call: Call, *, can_wait: bool = False) -> None:
        self._calls.append(call)
        self._is_urgent |= not can_wait

    def note_step(self, seconds: float) -> None:
        self._steps += 1
        self._waited_s += seconds
        self._last_step_s = seconds

    @property
    def is_due(self) -> bool:
        """Whether another step like the last one would be too long to wait."""
        return (
            self._is_urgent
            or self._steps >= self._most_steps
            or self._waited_s + self._last_step_s > LONGEST_WAIT_S
        )

    def take(self) -> list[Call]:
        calls, self._calls = self._calls, []
        self._is_urgent, self._steps, self._waited_s = False, 0, 0.0
        return calls
