"""Sends a backlog to the server, and gives every row a line.

Requests have their own threads, but all decisions and all writing happen on the caller's.
"""

import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from tandem.batch.errors import BatchStopped, NoCaption
from tandem.batch.inputs.windows import Window
from tandem.batch.running.backoff import RETRYABLE_ERRORS, Backoff, key_refused
from tandem.batch.running.calls import Call, Ended, Task
from tandem.batch.running.circuit_breaker import CircuitBreaker
from tandem.batch.running.concurrency import ConcurrencyLimit
from tandem.batch.running.progress import Progress
from tandem.batch.store.output import OutputWriter
from tandem.batch.store.resume import JobState
from tandem.client.results import Answer, ModelInfo
from tandem.client.synchronous import Client
from tandem.client.thinking import why_only_thinking
from tandem_core.errors import DeadlineExceeded, InvalidApiKey, Overloaded, TandemError

_TICK_S = 0.1
# The attempt after these is made with nothing else under way, so its failure is the row's own.
_SHARED_ATTEMPTS = 2
# More, and recordings would push each other out of the server's spool before their windows' turn.
_RECORDINGS_AHEAD = 2
_GRACE_S = 5  # For a call to notice its own deadline.


class Runner:
    def __init__(
        self,
        plan: JobState,
        client: Client,
        model: ModelInfo,
        output: OutputWriter,
        progress: Progress,
    ) -> None:
        job, backlog = plan.job, plan.backlog
        self._job, self._root, self._tally = job, job.root, backlog.tally
        self._client, self._model, self._output, self._progress = client, model, output, progress
        self._throttle = ConcurrencyLimit(job.concurrency, job.timeout)
        self._outage = Backoff(client, job.outage_timeout)
        self._breaker = CircuitBreaker(backlog.known_file, has_captions=plan.binding is not None)
        self._unread = (Task(*each, needs_windows=job.window is not None) for each in backlog)
        self._waiting: deque[Task] = deque()
        self._calls: dict[Call, None] = {}  # Oldest first.
        self._ended: SimpleQueue[Ended] = SimpleQueue()

    def run(self) -> None:
        try:
            while self._has_waiting() or self._calls:
                if not self._calls:
                    self._breaker.check()
                while self._may_send():
                    call = Call(self._waiting.popleft(), crowd=len(self._calls) + 1)
                    self._calls[call] = None
                    call.start(self._client, self._job, self._root, self._ended)
                if ended := self._next_ended():
                    self._settle(ended)
                self._output.sync_if_due()
                self._progress.show()
        finally:
            for call in self._calls:
                call.cancel()

    def _has_waiting(self) -> bool:
        if not self._waiting and (task := next(self._unread, None)):
            self._waiting.append(task)
        return bool(self._waiting)

    def _may_send(self) -> bool:
        if len(self._calls) >= self._throttle.limit or not self._has_waiting():
            return False
        task = self._waiting[0]
        if self._calls and max(task.setbacks, self._oldest.task.setbacks) >= _SHARED_ATTEMPTS:
            return False
        if (
            task.needs_windows
            and sum(call.task.needs_windows for call in self._calls) >= _RECORDINGS_AHEAD
        ):
            return False
        return not self._breaker.is_tripped and self._outage.is_over()

    @property
    def _oldest(self) -> Call:
        return next(iter(self._calls))

    def _next_ended(self) -> Ended | None:
        with suppress(Empty):
            return self._ended.get(timeout=_TICK_S)
        late_if_before = time.monotonic() - self._job.timeout - _GRACE_S
        if self._calls and self._oldest.started_at < late_if_before:
            self._oldest.cancel()
            return self._oldest, DeadlineExceeded("The file could not be read in time.")
        return None

    def _settle(self, ended: Ended) -> None:
        call, outcome = ended
        if call not in self._calls:  # It was given up for lost.
            return
        del self._calls[call]
        match outcome:
            case Answer():
                self._caption(call, outcome)
            case list():
                self._divide(call.task, outcome)
            case InvalidApiKey():
                raise key_refused(outcome) from outcome
            case Overloaded():
                self._throttle.back_off(call.crowd)
                self._outage.refused(outcome, is_idle=not self._calls)
                self._waiting.appendleft(call.task)
            case TandemError() if isinstance(outcome, RETRYABLE_ERRORS):
                self._retry(call, outcome)
            case TandemError():
                self._fail(call.task, outcome)
            case _:
                raise outcome

    def _caption(self, call: Call, answer: Answer) -> None:
        if answer.fingerprint != self._model.fingerprint:
            raise BatchStopped(
                f"The server's model has changed from {self._model.fingerprint} to "
                f"{answer.fingerprint}, so the job has stopped. Bring the first one back, and run "
                "it again."
            )
        self._throttle.answered(time.monotonic() - call.started_at)
        self._outage.served()
        if reason := why_only_thinking(answer):
            self._fail(call.task, NoCaption(f"{call.task.row.path}: {reason}"))
            return
        self._output.add_caption(call.task, answer)
        self._tally.add_answer(answer)
        self._progress.advance(call.task.share)
        self._breaker.succeeded(call.file)

    def _divide(self, task: Task, windows: list[Window]) -> None:
        parts = [Task(task.row, task.past, w) for w in windows if not task.past.has(w.index)]
        for part in parts:
            part.share = 1 / len(parts)
        # Ahead of the next recording, which may be waiting already.
        self._waiting.extendleft(reversed(parts if windows else [Task(task.row, task.past)]))

    def _retry(self, call: Call, error: TandemError) -> None:
        task = call.task
        self._outage.suspect()
        if isinstance(error, DeadlineExceeded):
            self._throttle.back_off(call.crowd)
            error = DeadlineExceeded(f"{error} The limit is {self._job.timeout:g} s (--timeout).")
        if task.setbacks < _SHARED_ATTEMPTS:
            task.setbacks += 1
            self._waiting.appendleft(task)
        else:
            self._fail(task, error)

    def _fail(self, task: Task, error: TandemError) -> None:
        self._breaker.failed(task.row, error)
        self._output.add_failure(task, error)
        self._tally.failed += 1
        self._progress.advance(task.share)
        self._progress.mention(error)
