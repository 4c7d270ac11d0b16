"""Where a request is in the decoder, as spans that follow one another."""

import threading
from types import TracebackType
from typing import Literal, Self

from tandem_core.telemetry.tracing import Attributes, TraceSpan

Stage = Literal["queue", "fetch", "prefill", "decode", "preempted"]


class Stages:
    """Each hangs from the caller's span, so that those which have ended outlive a crash.

    The event loop and the engine's thread both move it on.
    """

    def __init__(self, caller: TraceSpan) -> None:
        self.now: Stage = "queue"
        self.span = caller.child(self.now)
        self._caller = caller
        self._has_ended = False
        self._moving = threading.Lock()

    def enter(self, stage: Stage, attributes: Attributes | None = None) -> None:
        if stage == self.now:
            return
        with self._moving:
            if not self._has_ended:
                self.span.end()
                self.now, self.span = stage, self._caller.child(stage, attributes)

    def end(self, error: BaseException | None = None) -> None:
        with self._moving:
            self._has_ended = True
            self.span.end(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.end(error)
