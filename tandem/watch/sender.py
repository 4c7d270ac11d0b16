"""Sends the waiting windows to the server. The sources take turns."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from tandem.batch.errors import BatchError, BatchStopped, NoCaption
from tandem.batch.running.backoff import POLL_INTERVAL_S, RETRYABLE_ERRORS, Backoff
from tandem.batch.running.calls import options_of
from tandem.batch.running.concurrency import ConcurrencyLimit
from tandem.batch.running.preflight import check_same_model
from tandem.batch.still.reader import PictureReader
from tandem.client.inputs import Media
from tandem.client.results import ModelInfo
from tandem.client.synchronous import Client
from tandem.client.thinking import why_only_thinking
from tandem.watch.backlog import Backlog, Pending, Stage
from tandem.watch.job import Watch
from tandem.watch.store.kept import keep
from tandem.watch.store.lines import answer_columns
from tandem.watch.threads import in_thread
from tandem_core.errors import (
    DeadlineExceeded,
    InvalidApiKey,
    ModelNotFound,
    Overloaded,
    TandemError,
)

_MAX_RETRIES = 5  # Each is sent only after the server has said that it can serve.
_LEAST_PATIENCE_S = 10

log = logging.getLogger(__name__)


class Sender:
    def __init__(
        self,
        watch: Watch,
        client: Client,
        reader: PictureReader,
        backlogs: Iterable[Backlog],
        on_change: Callable[[Backlog], None],
    ) -> None:
        self._watch, self._job, self._client, self._reader = watch, watch.job, client, reader
        self._turns, self._on_change = deque(backlogs), on_change
        self._questions = watch.job.questions.for_row({})
        self._backoff = Backoff(client, watch.job.outage_timeout)
        self._in_flight = 0
        self._is_server_lost = True
        # A window in the server's queue cannot be skipped, so that queue stays under --max-lag.
        has_cameras = any(source.kind == "url" for source in watch.sources)
        self._longest_s = min(watch.job.timeout, watch.max_lag if has_cameras else math.inf)
        self.concurrency = ConcurrencyLimit(watch.job.concurrency, self._longest_s)
        self._set_patience(0)
        self.wake = asyncio.Event()

    @property
    def is_waiting_for_server(self) -> bool:
        return self._is_server_lost and not self._in_flight

    async def run(self, model: ModelInfo) -> None:
        self._is_server_lost = False
        async with asyncio.TaskGroup() as calls:
            while True:
                self.wake.clear()
                if self._in_flight >= self.concurrency.limit or not self._next():
                    await self.wake.wait()
                elif not await self._may_send():
                    await asyncio.sleep(POLL_INTERVAL_S)
                elif turn := self._next():
                    backlog, pending = turn
                    self._turns.remove(backlog)
                    self._turns.append(backlog)
                    pending.stage, self._is_server_lost = Stage.SENT, False
                    self._in_flight += 1
                    calls.create_task(self._send(model, backlog, pending, self._in_flight))

    def _next(self) -> tuple[Backlog, Pending] | None:
        for backlog in self._turns:
            if pending := backlog.first(Stage.WAITING):
                return backlog, pending
        return None

    async def _may_send(self) -> bool:
        try:
            return await in_thread(self._backoff.may_send)
        except InvalidApiKey as error:
            raise _bad_key(error) from error

    async def _send(
        self, model: ModelInfo, backlog: Backlog, pending: Pending, in_flight: int
    ) -> None:
        sent_at, limit_s = time.monotonic(), self._job.timeout
        if pending.is_live:
            limit_s = min(limit_s, self._patience_s)
        try:
            await self._ask(model, pending, limit_s)
        except InvalidApiKey as error:
            raise _bad_key(error) from error
        except ModelNotFound as error:
            raise BatchStopped(str(error)) from error
        except Overloaded as error:
            self.concurrency.halve(in_flight)
            self._backoff.on_overload(error, is_idle=self._in_flight == 1)
            pending.stage = Stage.WAITING
        except TandemError as error:
            self._retry_or_fail(pending, error, in_flight, limit_s)
        else:
            self._on_answers(time.monotonic() - sent_at, in_flight)
            columns = answer_columns(pending.window, pending.answers)
            kept = await in_thread(
                partial(keep, self._watch, self._reader, pending.window, columns)
            )
            pending.stage, pending.columns = Stage.ANSWERED, columns | kept
        self._in_flight -= 1
        self._on_change(backlog)

    async def _ask(self, model: ModelInfo, pending: Pending, limit_s: float) -> None:
        """One question follows the other, so that the later ones find the window's encoding."""
        window = pending.window
        start_s, end_s = window.clip_start_s, window.clip_end_s
        media = Media(window.clip, name=window.source, start_s=start_s, end_s=end_s)
        for question in self._questions[len(pending.answers) :]:
            options = options_of(self._job, question)
            options["timeout"] = limit_s
            answer = await in_thread(partial(self._client.ask, question.prompt, media, **options))
            check_same_model(model, answer)
            self._backoff.on_answer()
            if reason := why_only_thinking(answer):
                raise NoCaption(f"{window.source}: {reason}")
            pending.answers[question.name] = answer

    def _on_answers(self, latency_s: float, in_flight: int) -> None:
        self._set_patience(4 * latency_s)
        # A limit that grew while it was not used would flood the server once it slows down.
        if 2 * in_flight > self.concurrency.limit or latency_s > self._longest_s / 2:
            self.concurrency.on_answer(latency_s)

    def _set_patience(self, seconds: float) -> None:
        """A camera's later lines wait for its window, so that gets less time than --timeout.

        The time follows the server's speed. With a fixed one, a slow model would answer nothing.
        """
        self._patience_s = max(seconds, self._watch.max_lag, _LEAST_PATIENCE_S)

    def _retry_or_fail(
        self, pending: Pending, error: TandemError, in_flight: int, limit_s: float
    ) -> None:
        message = str(error)
        if isinstance(error, DeadlineExceeded):
            self.concurrency.halve(in_flight)
            self._set_patience(2 * limit_s)
            message += f" The limit is {limit_s:g} s (--timeout)."
            log.warning("The server has not answered a window in %.0f s", limit_s)
        if isinstance(error, RETRYABLE_ERRORS):
            self._backoff.on_retryable_error()
            self._is_server_lost = True
            if pending.retries < _MAX_RETRIES:
                pending.retries += 1
                pending.stage = Stage.WAITING
                return
        pending.stage = Stage.FAILED
        pending.columns = {"error": {"code": error.code, "message": message}}


def _bad_key(error: InvalidApiKey) -> BatchError:
    return BatchError(f"{error} With a right key, run the same command again to go on.")
