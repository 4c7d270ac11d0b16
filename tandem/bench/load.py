"""Sends the requests on their schedule, and records the result of each."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from tandem.bench.targets.base import Send
from tandem.bench.targets.reply import Failure, Reply
from tandem.bench.workload.files import Kind

_LAG_CHECK_INTERVAL_S = 0.02


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """`began_at` is when the request was due. Without a request rate, it is when it was sent."""

    kind: Kind
    began_at: float
    ended_at: float
    result: Reply | Failure

    @property
    def total_s(self) -> float:
        return self.ended_at - self.began_at


class LoadGenerator:
    """If a run is cancelled, `records` still has every request that had begun."""

    def __init__(self, max_concurrency: int | None) -> None:
        self.records: list[RequestRecord] = []
        self.delayed_requests = 0  # Requests that were due, but waited for --max-concurrency.
        self.max_loop_lag_s = 0.0  # A busy event loop makes the measured times too long.
        self._max_concurrency = max_concurrency

    async def run(
        self, requests: Sequence[tuple[Kind, Send]], due_times_s: Sequence[float] | None
    ) -> None:
        """With due times the load is open loop: a slow answer does not delay later requests."""
        slots = asyncio.Semaphore(self._max_concurrency or len(requests))
        lag_monitor = asyncio.create_task(self._monitor_loop_lag())
        bar = tqdm(total=len(requests), unit=" requests", leave=False, disable=None)
        started_at = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for number, (kind, send) in enumerate(requests):
                    due_at = started_at + due_times_s[number] if due_times_s else None
                    while due_at and (wait_s := due_at - time.perf_counter()) > 0:
                        await asyncio.sleep(wait_s)
                    task = tasks.create_task(self._send_one(kind, send, slots, due_at))
                    task.add_done_callback(lambda _: bar.update())
        finally:
            lag_monitor.cancel()
            bar.close()

    async def _send_one(
        self, kind: Kind, send: Send, slots: asyncio.Semaphore, due_at: float | None
    ) -> None:
        began_at = due_at
        result: Reply | Failure = Failure("interrupted", "The run was stopped.")
        if due_at is not None and slots.locked():
            self.delayed_requests += 1
        try:
            async with slots:
                began_at = due_at or time.perf_counter()
                result = await send()
        except Failure as failure:
            result = failure
        finally:
            if began_at is not None:
                ended_at = result.ended_at if isinstance(result, Reply) else time.perf_counter()
                self.records.append(RequestRecord(kind, began_at, ended_at, result))

    async def _monitor_loop_lag(self) -> None:
        while True:
            expected_at = time.perf_counter() + _LAG_CHECK_INTERVAL_S
            await asyncio.sleep(_LAG_CHECK_INTERVAL_S)
            self.max_loop_lag_s = max(self.max_loop_lag_s, time.perf_counter() - expected_at)
