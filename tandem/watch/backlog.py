"""The events of one source that have no line yet. It decides which windows go to the server."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from tandem.batch.errors import printable
from tandem.batch.still.compare import Scene, is_still
from tandem.client.results import Answer
from tandem.watch.sources.types import Failed, Finished, Gap, Window
from tandem.watch.store.lines import Line, line_of
from tandem.watch.store.output import Output
from tandem_core.errors import InvalidMedia

# A recorder may have many cameras, or begin a directory each hour. Each scene takes 0.5 MB.
_MAX_STREAMS = 128

log = logging.getLogger(__name__)


class Stage(Enum):
    DECODING = auto()  # Its scene is not known yet.
    WAITING = auto()
    SENT = auto()
    ANSWERED = auto()
    FAILED = auto()
    DROPPED = auto()  # Its clip is deleted.


@dataclass(slots=True, eq=False)
class Pending:
    window: Window
    stage: Stage
    arrived_at: float = field(default_factory=time.monotonic)
    scene: Scene | None = None
    compared_with: Scene | None = None
    is_still: bool = False
    retries: int = 0
    answers: dict[str, Answer] = field(default_factory=dict)
    columns: Line = field(default_factory=dict)  # Once it is answered or has failed.

    @property
    def is_live(self) -> bool:
        return self.window.time is not None

    @property
    def lag_s(self) -> float:
        return time.monotonic() - self.arrived_at if self.is_live else 0

    def compare(self, reference: "Pending | None") -> None:
        scene = reference.scene if reference else None
        if scene is not self.compared_with:
            self.compared_with, self.is_still = scene, is_still(self.scene, scene)


class Backlog:
    """Lines are written in the order of the events.

    A window is compared with the last one before it that is answered, or that still may be. So a
    still window takes no turn at the server. Its line waits for that answer, and if the answer
    never comes, the window is compared again, with an earlier one.
    """

    def __init__(self, output: Output, max_lag_s: float) -> None:
        self._output, self._max_lag_s = output, max_lag_s
        self._events: deque[Pending | Gap | Failed | Finished] = deque()
        self._answered: dict[str, Pending] = {}  # The last one that has its line, by stream.
        self._warned_at: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._events)

    def add(self, event: Pending | Gap | Failed | Finished) -> None:
        self._events.append(event)

    def first(self, stage: Stage) -> Pending | None:
        """Leaves out still windows."""
        return next((p for p in self._windows() if p.stage is stage and not p.is_still), None)

    def update(self) -> None:
        """Compares the windows, drops those that have waited too long, and writes what it can."""
        self._compare()
        for pending in self._windows():
            is_waiting = pending.stage in (Stage.DECODING, Stage.WAITING)
            if is_waiting and pending.lag_s > self._max_lag_s:
                why = f"a window has waited over {self._max_lag_s:g} s (--max-lag)"
                self._drop(pending, why)
        self._write_ready()

    def give_up(self) -> None:
        """Live windows are skipped. A file's windows are left for the next run."""
        for pending in self._windows():
            if pending.is_live and pending.stage not in (Stage.ANSWERED, Stage.FAILED):
                self._drop(pending, "the command is stopping")
        self._write_ready()

    def _windows(self) -> list[Pending]:
        return [event for event in self._events if isinstance(event, Pending)]

    def _compare(self) -> None:
        references = dict(self._answered)
        for pending in self._windows():
            stream = pending.window.stream
            if pending.stage in (Stage.WAITING, Stage.DROPPED):
                pending.compare(references.get(stream))
            if pending.stage in (Stage.FAILED, Stage.DROPPED) or pending.is_still:
                continue
            references[stream] = pending

    def _drop(self, pending: Pending, why: str) -> None:
        if pending.stage is not Stage.DROPPED and not pending.is_still:
            self._warn("behind", f"{pending.window.source} is behind: {why}, so it is skipped")
        pending.stage = Stage.DROPPED
        pending.window.clip.unlink(missing_ok=True)

    def _write_ready(self) -> None:
        self._compare()
        while self._events:
            match event := self._events[0]:
                case Gap():
                    self._output.add(line_of(event, {"skipped": "offline", "reason": event.reason}))
                case Failed():
                    error = {"code": InvalidMedia.code, "message": event.reason}
                    self._output.add(line_of(event, {"error": error}))
                    log.warning("%s", printable(f"{event.source} cannot be read: {event.reason}"))
                case Finished():
                    self._output.finish(event)
                case Pending():
                    if (columns := self._columns_of(event)) is None:
                        return
                    self._output.add(line_of(event.window, columns))
                    event.window.clip.unlink(missing_ok=True)
            self._events.popleft()

    def _columns_of(self, pending: Pending) -> dict[str, Any] | None:
        """`pending` is the oldest event. Returns None if it must wait."""
        window = pending.window
        if pending.is_still:
            answered = self._answered[window.stream].columns
            alerts = {"alerts": answered["alerts"]} if "alerts" in answered else {}
            return {"skipped": "still", **alerts}
        if pending.stage is Stage.DROPPED:
            return {"skipped": "behind"}
        if pending.stage is Stage.FAILED:
            error = pending.columns["error"]
            self._warn(error["code"], f"A window has failed: {error['message']}")
        elif pending.stage is Stage.ANSWERED:
            for warning in pending.columns.get("warnings", [])[:1]:
                self._warn("warning", f"{window.source}: {warning}", every_s=3600)
            pending.compared_with = None
            self._answered.pop(window.stream, None)
            self._answered[window.stream] = pending
            if len(self._answered) > _MAX_STREAMS:
                del self._answered[next(iter(self._answered))]
                self._compare()
        return pending.columns or None

    def _warn(self, kind: str, message: str, every_s: float = 60) -> None:
        now = time.monotonic()
        if kind not in self._warned_at or now - self._warned_at[kind] >= every_s:
            self._warned_at[kind] = now
            log.warning("%s", printable(message))
