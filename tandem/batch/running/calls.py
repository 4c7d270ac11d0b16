"""One request to the server, on a thread of its own."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window, windows_of
from tandem.batch.job import Job
from tandem.batch.store.row_status import RowStatus
from tandem.client.inputs import Media
from tandem.client.results import Answer
from tandem.client.synchronous import Client, Stream


@dataclass(slots=True)
class Task:
    row: Row
    past: RowStatus
    window: Window | None = None
    needs_windows: bool = False  # Then its outcome is those, and not a caption.
    share: float = 1  # Of the work that its row had left.
    setbacks: int = 0

    def media(self, file: Path) -> Media:
        span = self.window or self.row
        return Media(file, start_s=span.start_s, end_s=span.end_s)


def find_windows(client: Client, job: Job, row: Row, file: Path) -> list[Window]:
    """An image has none. This uploads the file, and the server keeps it for the windows."""
    assert job.window is not None
    one_frame = Media(file, start_s=row.start_s, end_s=row.end_s, num_frames=1)
    [seen] = client.tokenize(
        job.messages(row.prompt), one_frame, timeout=job.timeout, **job.options
    ).media
    if seen.duration_s is None:
        return []
    start_s, end_s = job.span_of(row)
    return windows_of(start_s, min(end_s, seen.duration_s), job.window, job.overlap)


class Call:
    def __init__(self, task: Task, crowd: int) -> None:
        self.task = task
        self.crowd = crowd  # Calls under way when it began, itself included.
        self.started_at = time.monotonic()
        self.file: Path | None = None
        self._stream: Stream | None = None
        self._is_cancelled = False

    def start(self, client: Client, job: Job, root: Path, ended: "SimpleQueue[Ended]") -> None:
        def run() -> None:
            try:
                ended.put((self, self._outcome(client, job, root)))
            except Exception as error:
                ended.put((self, error))

        # A daemon, since a read from a dead network disk may never return.
        threading.Thread(target=run, name="tandem-batch", daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream:
            self._stream.close()

    def _outcome(self, client: Client, job: Job, root: Path) -> Answer | list[Window]:
        self.file = self.task.row.file(root)
        if self.task.needs_windows:
            return find_windows(client, job, self.task.row, self.file)
        messages, media = job.messages(self.task.row.prompt), self.task.media(self.file)
        with client.stream(messages, media, timeout=job.timeout, **job.options) as self._stream:
            if self._is_cancelled:
                self._stream.close()
            for _ in self._stream:
                pass
            return self._stream.answer


Ended = tuple[Call, Answer | list[Window] | Exception]
