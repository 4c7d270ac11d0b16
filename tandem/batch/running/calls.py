"""Sends one task to the server, on its own thread."""

import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import cast

from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window, windows_of
from tandem.batch.job import Job
from tandem.batch.store.pending_rows import Task
from tandem.client.inputs import CallOptions, Media
from tandem.client.results import Answer
from tandem.client.synchronous import Client, Stream


def _options_of(job: Job) -> CallOptions:
    # The runner waits after a refusal. A wait inside the call would use up the row's timeout.
    return cast(CallOptions, {**job.options, "timeout": job.timeout, "max_wait": 0})


def find_windows(client: Client, job: Job, row: Row, file: Path) -> list[Window]:
    """Asks the server for the video's duration, which also uploads it. An image has no windows."""
    assert job.window is not None
    one_frame = Media(file, start_s=row.start_s, end_s=row.end_s, num_frames=1)
    messages = job.messages(row.prompt)
    [report] = client.tokenize(messages, one_frame, **_options_of(job)).media
    if report.duration_s is None:
        return []
    # A row's own times override the job's.
    start_s = job.options.get("start_s") if row.start_s is None else row.start_s
    end_s = job.options.get("end_s") if row.end_s is None else row.end_s
    end_s = report.duration_s if end_s is None else min(end_s, report.duration_s)
    return windows_of(start_s or 0.0, end_s, job.window, job.overlap)


class Call:
    def __init__(self, task: Task, in_flight: int) -> None:
        self.task = task
        self.in_flight = in_flight  # The number of calls when this one started, including it.
        self.started_at = time.monotonic()
        self.file: Path | None = None
        self._stream: Stream | None = None
        self._is_cancelled = False

    def start(self, client: Client, job: Job, root: Path, done: "SimpleQueue[CallResult]") -> None:
        def run() -> None:
            try:
                done.put((self, self._send(client, job, root)))
            except Exception as error:
                done.put((self, error))

        # A daemon thread, because a read from a dead network disk may never return.
        threading.Thread(target=run, name="tandem-batch", daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream:
            self._stream.close()

    def _send(self, client: Client, job: Job, root: Path) -> Answer | list[Window]:
        self.file = self.task.row.file(root)
        if self.task.needs_windows:
            return find_windows(client, job, self.task.row, self.file)
        messages, media = job.messages(self.task.row.prompt), self.task.media(self.file)
        with client.stream(messages, media, **_options_of(job)) as self._stream:
            if self._is_cancelled:  # `cancel` ran before there was a stream to close.
                self._stream.close()
            for _ in self._stream:
                pass
            return self._stream.answer


CallResult = tuple[Call, Answer | list[Window] | Exception]
