"""The work that is left for a row: its files, its windows and its questions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tandem.batch.errors import printable
from tandem.batch.files.storage import Lease
from tandem.batch.files.types import LocalFile
from tandem.batch.files.url import as_url
from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window
from tandem.batch.questions.asking import Question
from tandem.batch.store.output import Subject
from tandem.batch.store.row_status import RowStatus
from tandem.batch.store.versions import Version
from tandem.client.inputs import Media
from tandem.client.results import Answer

log = logging.getLogger(__name__)


@dataclass(slots=True)
class OpenRow:
    """What the tasks of one row share."""

    row: Row
    status: RowStatus
    lease: Lease
    open_tasks: int = 1
    # The row's first call sets these.
    questions: list[Question] = field(default_factory=list)
    versions: list[Version] = field(default_factory=list)
    video: int = 0  # Which of its files has the windows.


@dataclass(slots=True)
class Task:
    """One line to write: for a whole row, or for one window of its video."""

    of: OpenRow
    window: Window | None = None
    needs_windows: bool = False  # If true, the next request finds the windows and asks nothing.
    progress: float = 1  # The fraction of a row that this task counts for in the progress bar.
    retries: int = 0
    answers: dict[str, Answer] = field(default_factory=dict)
    # These are for --skip-still.
    needs_look: bool = False  # If true, the next call compares pictures and sends nothing.
    scene: int | None = None  # The first window that showed what this one does.
    held_alerts: Mapping[str, float | None] | None = None  # Set if the window is skipped.

    @property
    def question(self) -> Question:
        """The next one to ask."""
        return self.of.questions[len(self.answers)]

    @property
    def subject(self) -> Subject:
        return Subject(self.of.row, self.of.status, self.of.versions, self.window, self.scene)

    def media(self, files: Sequence[LocalFile], *, num_frames: int | None = None) -> list[Media]:
        times = self.window or self.of.row
        start_s, end_s = times.start_s, times.end_s
        return [
            Media(file.path, name=file.name, start_s=start_s, end_s=end_s, num_frames=num_frames)
            for file in files
        ]

    def split(self, windows: list[Window]) -> list["Task"]:
        """Returns a task for each window that has no line yet, or one task if there are none."""
        status = self.of.status
        # A longer video may have grown. In a shorter one, the old windows held other frames.
        is_shorter = len(windows) < status.windows
        is_unexplained = is_shorter or (len(windows) > status.windows and not status.files)
        if windows and status.is_windowed and is_unexplained:
            log.warning(
                "%s had %d windows in an earlier run, and now has %d. Its file has changed, or its "
                "length is now read correctly. %s",
                printable(str(as_url(self.of.row.path) or self.of.row.path)),
                status.windows,
                len(windows),
                "All of it is captioned again. Use the lines with the highest tandem.revision"
                if is_shorter
                else "Delete its lines to caption all of it again",
            )
            if is_shorter:
                status.begin_revision(status.revision + 1)
        missing = [window for window in windows if not status.has_window(window.index)]
        tasks = [Task(self.of, window, progress=1 / len(missing)) for window in missing]
        return tasks if windows else [Task(self.of)]
