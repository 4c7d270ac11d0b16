"""Sends a task's next request to the server, on its own thread."""

import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from tandem.batch.files.types import LocalFile
from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window, windows_of
from tandem.batch.job import Job
from tandem.batch.questions.asking import Question
from tandem.batch.running.still_windows import Look
from tandem.batch.running.tasks import OpenRow, Task
from tandem.batch.store.versions import outdated_lines, version_of
from tandem.client.results import Answer
from tandem.client.synchronous import Client, Stream
from tandem_core.errors import InvalidRequest


class StillWritten(Exception):
    """A row's file is too new, or has changed since the run began. The next run takes the row."""


def options_of(job: Job, question: Question) -> dict[str, Any]:
    # The runner waits after a refusal. A wait inside the call would use up the row's timeout.
    return {**question.options, "timeout": job.timeout, "max_wait": 0}


def questions_of(job: Job, row: Row) -> list[Question]:
    try:
        if row.error:
            raise InvalidRequest(f"{row.error}.")
        return job.questions.for_row(row.columns, row.prompt)
    except InvalidRequest as error:
        raise InvalidRequest(f"Line {row.line}: {error}" if row.line else str(error)) from None


def open_files(job: Job, of: OpenRow) -> list[LocalFile]:
    of.questions = of.questions or questions_of(job, of.row)
    files = of.lease.files()
    # All of a row's lines get the version from before its first request. So if the file changes
    # later, the next run sees that.
    if not of.versions:
        if job.is_too_new([file.stat for file in files]) or outdated_lines(of.status, files):
            raise StillWritten
        of.versions = [version_of(file) for file in files]
    return files


def find_windows(client: Client, job: Job, task: Task, files: Sequence[LocalFile]) -> list[Window]:
    """Asks the server for the video's duration, which also uploads it. An image has no windows."""
    assert job.window is not None
    row, question = task.of.row, task.question
    media = task.media(files, num_frames=1)
    reports = client.tokenize(question.prompt, *media, **options_of(job, question)).media
    durations_s = [report.duration_s for report in reports if report.duration_s is not None]
    if not durations_s:
        return []
    if len(durations_s) > 1:
        raise InvalidRequest(f"--window takes one video in a row, not {len(durations_s)}.")
    task.of.video = next(at for at, report in enumerate(reports) if report.duration_s is not None)
    # A row's own times override the job's.
    start_s = job.options.get("start_s") if row.start_s is None else row.start_s
    end_s = job.options.get("end_s") if row.end_s is None else row.end_s
    end_s = durations_s[0] if end_s is None else min(end_s, durations_s[0])
    return windows_of(start_s or 0.0, end_s, job.window, job.overlap)


class Call:
    def __init__(self, task: Task, in_flight: int, look: Callable[[Task, LocalFile], Look]) -> None:
        self.task, self._look = task, look
        self.in_flight = in_flight  # The number of calls when this one started, including it.
        self.started_at = time.monotonic()
        self.name = ""  # Of the row's first file.
        self._stream: Stream | None = None
        self._is_cancelled = False

    def start(self, client: Client, job: Job, done: "SimpleQueue[CallResult | None]") -> None:
        def run() -> None:
            try:
                done.put((self, self._send(client, job)))
            except Exception as error:
                done.put((self, error))

        # A daemon thread, because a read from a dead network disk may never return.
        threading.Thread(target=run, name="tandem-batch", daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream:
            self._stream.close()

    def _send(self, client: Client, job: Job) -> Answer | list[Window] | Look:
        task = self.task
        files = open_files(job, task.of)
        self.name = files[0].name
        if task.needs_windows:
            return find_windows(client, job, task, files)
        if task.needs_look:
            return self._look(task, files[task.of.video])
        options = options_of(job, task.question)
        with client.stream(task.question.prompt, *task.media(files), **options) as self._stream:
            if self._is_cancelled:  # `cancel` ran before there was a stream to close.
                self._stream.close()
            for _ in self._stream:
                pass
            return self._stream.answer


CallResult = tuple[Call, Answer | list[Window] | Look | Exception]
