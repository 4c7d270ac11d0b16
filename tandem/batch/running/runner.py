"""The main loop of a job: sends the pending rows, retries, and records each result.

Each request has its own thread. All decisions and all writes happen on the caller's thread.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from tandem.batch.errors import BatchError, NoCaption
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import LocalFile
from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window
from tandem.batch.job import Job
from tandem.batch.running.backoff import RETRYABLE_ERRORS, Backoff
from tandem.batch.running.calls import Call, CallResult, StillWritten
from tandem.batch.running.circuit_breaker import CircuitBreaker
from tandem.batch.running.concurrency import ConcurrencyLimit
from tandem.batch.running.preflight import check_same_model
from tandem.batch.running.recorder import Recorder
from tandem.batch.running.still_windows import Look, StillWindows
from tandem.batch.running.task_queue import TaskQueue
from tandem.batch.running.tasks import Task
from tandem.batch.still.reader import PictureReader
from tandem.batch.store.row_status import RowStatus
from tandem.client.results import Answer, ModelInfo
from tandem.client.synchronous import Client
from tandem.client.thinking import why_only_thinking
from tandem_core.errors import DeadlineExceeded, InvalidApiKey, Overloaded, TandemError

_POLL_S = 0.1
# The last retry is sent with no other request in flight. If it fails, the row is at fault.
_MAX_RETRIES = 2
# With more, videos would evict each other from the server's source cache before their windows run.
_MAX_VIDEOS_UPLOADING = 2
_GRACE_S = 5  # Extra time for a call to report its own timeout, before the runner abandons it.


class Runner:
    def __init__(
        self, job: Job, client: Client, model: ModelInfo, storage: Storage, breaker: CircuitBreaker
    ) -> None:
        self._job, self._client, self._model = job, client, model
        self._storage, self._breaker = storage, breaker
        self._concurrency = ConcurrencyLimit(job.concurrency, job.timeout)
        self._backoff = Backoff(client, job.outage_timeout)
        self._calls: dict[Call, None] = {}  # The calls in flight, as a set with the oldest first.
        self._results: SimpleQueue[CallResult | None] = SimpleQueue()  # None only wakes the loop.

    def run(self, rows: Iterable[tuple[Row, RowStatus]], recorder: Recorder) -> None:
        """If it does not raise, it may be called again with more rows."""
        self._recorder = recorder
        self._pictures = PictureReader(_MAX_VIDEOS_UPLOADING, self._job.timeout)
        self._still: dict[str, StillWindows] = {}  # By the key of each open row.
        self._waiting = TaskQueue(self._job, self._storage, rows, partial(self._results.put, None))
        try:
            while self._calls or self._waiting:
                if not self._calls:
                    self._breaker.raise_if_tripped()
                while self._may_send():
                    call = Call(self._waiting.pop(), len(self._calls) + 1, self._look)
                    self._calls[call] = None
                    call.start(self._client, self._job, self._results)
                if result := self._next_result():
                    self._handle(result)
                recorder.tick()
        except InvalidApiKey as error:  # No row is at fault, and waiting will not help.
            raise BatchError(
                f"{error} The job has stopped. With a right key, run it again to resume."
            ) from error
        finally:
            for call in self._calls:
                call.cancel()
            self._pictures.close()

    def _may_send(self) -> bool:
        task = self._waiting.peek()
        if task is None or len(self._calls) >= self._concurrency.limit:
            return False
        if self._calls and max(task.retries, self._oldest_call.task.retries) >= _MAX_RETRIES:
            return False  # A last retry runs alone, whether it is the next task or in flight.
        if task.needs_windows:
            uploading = sum(call.task.needs_windows or call.task.needs_look for call in self._calls)
            if uploading >= _MAX_VIDEOS_UPLOADING:
                return False
        return not self._breaker.is_tripped and self._backoff.may_send()

    @property
    def _oldest_call(self) -> Call:
        return next(iter(self._calls))

    def _next_result(self) -> CallResult | None:
        with suppress(Empty):
            if result := self._results.get(timeout=_POLL_S):
                return result
        # The client's timeout cannot interrupt a read from a dead network disk.
        stuck_if_before = time.monotonic() - self._job.timeout - _GRACE_S
        if self._calls and self._oldest_call.started_at < stuck_if_before:
            self._oldest_call.cancel()
            return self._oldest_call, DeadlineExceeded("The file could not be read in time.")
        return None

    def _handle(self, result: CallResult) -> None:
        call, outcome = result
        if call not in self._calls:  # `_next_result` has already timed it out.
            return
        del self._calls[call]
        match outcome:
            case Answer():
                self._take_answer(call, outcome)
            case list():
                self._split(call.task, outcome)
            case Look():
                self._go_on(self._still[call.task.of.status.key].on_look(call.task, outcome))
            case StillWritten():
                self._recorder.add_deferred(call.task)
                self._waiting.finish(call.task)
            case InvalidApiKey():
                raise outcome
            case Overloaded():
                self._concurrency.halve(call.in_flight)
                self._backoff.on_overload(outcome, is_idle=not self._calls)
                self._waiting.put_back(call.task)
            case TandemError() if isinstance(outcome, RETRYABLE_ERRORS):
                self._retry(call, outcome)
            case TandemError():
                self._fail(call.task, outcome)
            case _:
                raise outcome

    def _split(self, task: Task, windows: list[Window]) -> None:
        tasks, status = task.split(windows), task.of.status
        if self._job.skip_still and windows and tasks:
            still = self._still[status.key] = StillWindows(windows, tasks, status)
            self._waiting.finish(task, still.next_look(), later=len(tasks) - 1)
        else:
            self._waiting.finish(task, tasks)

    def _look(self, task: Task, file: LocalFile) -> Look:
        assert task.window is not None
        return self._still[task.of.status.key].look(self._pictures, file, task.window)

    def _go_on(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.held_alerts is not None:
                self._recorder.add_caption(task)
                self._finish(task)
        for task in reversed(tasks):
            if task.held_alerts is None:
                self._waiting.put_back(task)

    def _finish(self, task: Task, *, is_failure: bool = False) -> None:
        key = task.of.status.key
        if key in self._still and task.held_alerts is None:
            self._go_on(self._still[key].on_line(task, is_failure=is_failure))
        self._waiting.finish(task)
        if not task.of.open_tasks:
            self._still.pop(key, None)

    def _take_answer(self, call: Call, answer: Answer) -> None:
        check_same_model(self._model, answer)
        self._concurrency.on_answer(time.monotonic() - call.started_at)
        self._backoff.on_answer()
        task, of = call.task, call.task.of
        if reason := why_only_thinking(answer):
            self._fail(task, NoCaption(f"{call.name}: {reason}"))
            return
        task.answers[task.question.name], task.retries = answer, 0
        if len(task.answers) < len(of.questions):
            self._waiting.put_back(task)  # At the front, while the caches still hold its media.
            return
        self._recorder.add_caption(task)
        self._breaker.on_caption(of.row)
        self._finish(task)

    def _retry(self, call: Call, error: TandemError) -> None:
        task = call.task
        self._backoff.on_retryable_error()
        if isinstance(error, DeadlineExceeded):
            self._concurrency.halve(call.in_flight)
            error = DeadlineExceeded(f"{error} The limit is {self._job.timeout:g} s (--timeout).")
        if task.retries < _MAX_RETRIES:
            task.retries += 1
        elif self._recorder.gives_up(error):
            self._fail(task, error)
            return
        self._waiting.put_back(task)

    def _fail(self, task: Task, error: TandemError) -> None:
        self._breaker.on_failure(task.of.row, error)
        self._recorder.add_failure(task, error)
        self._finish(task, is_failure=True)
