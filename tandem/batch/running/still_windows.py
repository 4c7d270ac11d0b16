"""`--skip-still`: decides which windows of a video are sent.

The windows are looked at in order, ahead of their answers. Each either begins a scene, or is still
and belongs to the scene before it. A scene's first window is answered, or its next if that fails,
and the rest take that answer's alerts. So the lines do not depend on the order of the answers.
"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pydantic_core import from_json

from tandem.batch.errors import printable
from tandem.batch.files.types import LocalFile
from tandem.batch.inputs.windows import Window
from tandem.batch.questions.answers import alerts_of
from tandem.batch.running.tasks import Task
from tandem.batch.still.reader import NoPicture, PictureReader
from tandem.batch.store.row_status import RowStatus

if TYPE_CHECKING:
    from tandem.batch.still.compare import Scene

log = logging.getLogger(__name__)


class Look(NamedTuple):
    is_still: bool
    scene: "Scene | None"  # What the next window is compared with.


@dataclass(slots=True)
class _Answer:
    """A scene's answer. If it is neither known nor asked for, all tries so far have failed."""

    alerts: Mapping[str, float | None] | None = None
    is_asked: bool = False
    waiting: deque[Task] = field(default_factory=deque)


class StillWindows:
    """The methods that return tasks give those that can now go on: to a call, or to their line."""

    def __init__(self, windows: Sequence[Window], tasks: Sequence[Task], status: RowStatus) -> None:
        """`tasks` are for the windows that have no line yet."""
        self._windows, self._unseen = windows, deque(tasks)
        lines = (line for line in status.lines if line.revision == status.revision)
        self._earlier = {line.window: line for line in lines}
        self._answers: dict[int, _Answer] = {}
        self._first: int | None = None  # The first window of the current scene.
        self._scene: Scene | None = None
        self._is_scene_read = True
        self._has_warned = False

    def next_look(self) -> list[Task]:
        if not self._unseen:
            self._scene = None  # The row may stay open for long.
            return []
        task = self._unseen.popleft()
        assert task.window is not None
        if line := self._earlier.get(task.window.index - 1):  # An earlier run stopped here.
            self._first, self._is_scene_read = line.scene, False
            if line.scene is not None:
                answer = self._answers.setdefault(line.scene, _Answer())
                if line.alerts and not answer.is_asked:
                    answer.alerts = from_json(line.alerts)
        task.needs_look = True
        return [task]

    def look(self, reader: PictureReader, file: LocalFile, window: Window) -> Look:
        """Runs on a call's thread. A video has only one such call at a time."""
        from tandem.batch.still.compare import is_still  # Other jobs start sooner without NumPy.

        before = self._scene
        if not self._is_scene_read:
            first = None if self._first is None else self._windows[self._first]
            before = self._read(reader, file, first) if first else None
        scene = self._read(reader, file, window)
        return Look(True, before) if is_still(scene, before) else Look(False, scene)

    def on_look(self, task: Task, look: Look) -> list[Task]:
        assert task.window is not None
        self._scene, self._is_scene_read = look.scene, True
        if not look.is_still or self._first is None:
            self._first = task.window.index
            self._answers[self._first] = _Answer()
        task.needs_look, task.scene, task.retries = False, self._first, 0
        self._answers[self._first].waiting.append(task)
        return self._release(self._answers[self._first]) + self.next_look()

    def on_line(self, task: Task, *, is_failure: bool = False) -> list[Task]:
        """Takes each task that made a call, once it has its line."""
        if task.scene is None:  # Its file could not be opened.
            self._first, self._scene, self._is_scene_read = None, None, True
            return self.next_look()
        answer = self._answers[task.scene]
        answer.alerts, answer.is_asked = None if is_failure else alerts_of(task.answers), False
        return self._release(answer)

    def _release(self, answer: _Answer) -> list[Task]:
        if answer.is_asked or not answer.waiting:
            return []
        if answer.alerts is None:
            answer.is_asked = True
            return [answer.waiting.popleft()]
        still, answer.waiting = list(answer.waiting), deque()
        for task in still:
            task.held_alerts = answer.alerts
        return still

    def _read(self, reader: PictureReader, file: LocalFile, window: Window) -> "Scene | None":
        try:
            return reader.scene(file.path, window.start_s, window.end_s)
        except NoPicture as error:
            if not (self._has_warned or reader.is_closed):
                self._has_warned = True
                message = f"{file.name} at {window.start_s:g} s: {error}"
                log.warning("%s --skip-still does not skip such a window", printable(message))
            return None
