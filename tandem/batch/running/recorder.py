"""What a runner does with each finished task."""

from typing import Protocol

from tandem.batch.running.progress import Progress
from tandem.batch.running.tasks import Task
from tandem.batch.store.output import OutputWriter
from tandem.batch.store.report import JobStats
from tandem_core.errors import TandemError


class Recorder(Protocol):
    def add_caption(self, task: Task) -> None: ...

    def add_failure(self, task: Task, error: TandemError) -> None: ...

    def add_deferred(self, task: Task) -> None: ...

    def gives_up(self, error: TandemError) -> bool:
        """Whether a task fails after its last retry. If not, it is sent again."""

    def tick(self) -> None:
        """The runner calls this several times a second."""


class JobRecorder:
    """Writes a job's files, counts its lines, and shows its progress."""

    def __init__(self, output: OutputWriter, stats: JobStats, progress: Progress) -> None:
        self._output, self._stats, self._progress = output, stats, progress

    def add_caption(self, task: Task) -> None:
        if task.held_alerts is None:
            self._output.add_caption(task.subject, task.answers)
            self._stats.add_answers(task.answers)
        else:
            self._output.add_still(task.subject, task.held_alerts)
            self._stats.still += 1
        self._progress.done_this_run += task.progress

    def add_failure(self, task: Task, error: TandemError) -> None:
        self._output.add_failure(task.subject, error)
        self._stats.failed += 1
        self._progress.print_failure(error)
        self._progress.done_this_run += task.progress

    def add_deferred(self, task: Task) -> None:
        self._stats.deferred += 1

    def gives_up(self, error: TandemError) -> bool:
        return True  # --retry-failed can send it again.

    def tick(self) -> None:
        self._output.sync_if_due()
        self._progress.show()
