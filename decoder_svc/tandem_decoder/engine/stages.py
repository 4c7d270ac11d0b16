"""Tracks the stage that a request is in, with one trace span for each stage."""

import threading
from typing import Literal, Self

from tandem_core.telemetry.tracing import Attributes, TraceSpan

Stage = Literal["queue", "fetch", "prefill", "decode", "preempted"]


class Stages:
    """Both the event loop and the engine's thread change the stage.

    Each span is a direct child of the caller's span. A parent in this process would be lost in a
    crash, and the finished spans would then have no place in the trace.
    """

    def __init__(self, caller: TraceSpan) -> None:
        self.current: Stage = "queue"
        self.span = caller.child(self.current)
        self._caller = caller
        self._has_ended = False
        self._lock = threading.Lock()

    def enter(self, stage: Stage, attributes: Attributes | None = None) -> None:
        if stage == self.current:
            return
        with self._lock:
            if not self._has_ended:
                self.span.end()
                self.current, self.span = stage, self._caller.child(stage, attributes)

    def end(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._has_ended = True
            self.span.end(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)
