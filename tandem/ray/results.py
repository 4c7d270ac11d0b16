"""Collects the results of one batch, and keeps the pool's faults out of its rows."""

import os
from typing import Any

from PIL import Image

from tandem.batch.job import Job
from tandem.batch.questions.answers import columns_of
from tandem.batch.running.backoff import RETRYABLE_ERRORS, Backoff
from tandem.batch.running.tasks import Task
from tandem.client.synchronous import Client
from tandem_core.errors import DeadlineExceeded, TandemError


class Results:
    """A runner's Recorder. The key of each row's status is its index in the batch."""

    def __init__(self, client: Client, job: Job, count: int) -> None:
        self.rows: list[dict[str, Any]] = [{} for _ in range(count)]
        self._client, self._job = client, job
        self._outage = Backoff(client, job.outage_timeout)

    def add_caption(self, task: Task) -> None:
        self.rows[int(task.of.status.key)] = columns_of(task.answers, taken=task.of.row.columns)
        self._outage.on_answer()

    def add_failure(self, task: Task, error: TandemError) -> None:
        self.rows[int(task.of.status.key)] = {"error": {"code": error.code, "message": str(error)}}

    def add_deferred(self, task: Task) -> None:
        raise AssertionError("Only a job with min_age or with earlier runs defers a row.")

    def gives_up(self, error: TandemError) -> bool:
        # Other workers share the pool, so a request that ran alone here can still have queued.
        if isinstance(error, DeadlineExceeded) and self._is_pool_responsive():
            return True
        self._outage.wait_out(error)
        return False

    def tick(self) -> None:
        pass

    def _is_pool_responsive(self) -> bool:
        uncached = Image.frombytes("L", (64, 64), os.urandom(64 * 64))
        timeout = self._job.timeout / 4
        try:
            self._client.ask("?", uncached, detail="low", max_tokens=1, timeout=timeout, max_wait=0)
        except RETRYABLE_ERRORS:
            return False
        return True
