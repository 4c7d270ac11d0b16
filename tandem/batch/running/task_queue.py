"""The tasks that wait to be sent. Their files are fetched ahead of need."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from tandem.batch.files.storage import Storage
from tandem.batch.inputs.rows import Row
from tandem.batch.job import Job
from tandem.batch.running.tasks import OpenRow, Task
from tandem.batch.store.row_status import RowStatus


class TaskQueue:
    def __init__(
        self,
        job: Job,
        storage: Storage,
        rows: Iterable[tuple[Row, RowStatus]],
        on_fetched: Callable[[], None],
    ) -> None:
        self._job, self._storage, self._on_fetched = job, storage, on_fetched
        self._unread = iter(rows)
        self._has_unread = True
        self._fetching: list[Task] = []
        self._ready: deque[Task] = deque()
        self._open_rows = 0

    def __bool__(self) -> bool:
        """Whether a task is still to be sent."""
        self._read_ahead()
        return bool(self._ready or self._fetching) or self._has_unread

    def peek(self) -> Task | None:
        """Returns the next task whose files are here. A slow download holds up no other row."""
        self._read_ahead()
        if not self._ready:
            fetching, self._fetching = self._fetching, []
            for task in fetching:
                (self._ready if task.of.lease.is_ready else self._fetching).append(task)
        return self._ready[0] if self._ready else None

    def pop(self) -> Task:
        return self._ready.popleft()

    def put_back(self, task: Task) -> None:
        self._ready.appendleft(task)

    def finish(self, task: Task, successors: Sequence[Task] = (), *, later: int = 0) -> None:
        """`successors` are of the same row, and go ahead of other rows. `later` more will come."""
        self._ready.extendleft(reversed(successors))
        task.of.open_tasks += len(successors) + later - 1
        if not task.of.open_tasks:
            self._open_rows -= 1
            task.of.lease.release()

    def _read_ahead(self) -> None:
        # Twice the concurrency, so that each request in flight has its successor at hand.
        # Rows that wait for a dead host are not counted, or they would hold up all others.
        most = 2 * max(self._job.concurrency, 8) + self._storage.retrying
        while self._has_unread and self._open_rows < most:
            if self._open_rows and not self._storage.has_room:
                return
            if (pending := next(self._unread, None)) is None:
                self._has_unread = False
                return
            row, status = pending
            lease = self._storage.lease(() if row.error else row.files, self._on_fetched)
            needs_windows = self._job.window is not None
            self._fetching.append(Task(OpenRow(row, status, lease), needs_windows=needs_windows))
            self._open_rows += 1
