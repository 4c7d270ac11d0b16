"""Sends requests on time, and keeps what became of every one."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from tandem.bench.targets.base import Send
from tandem.bench.targets.reply import Failure, Reply
from tandem.bench.workload.files import Kind

_PULSE_S = 0.02


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """Its times count from `began_at`, which is before the sending if the request had to wait."""

    kind: Kind
    began_at: float
    ended_at: float
    result: Reply | Failure

    @property
    def reply(self) -> Reply | None:
        return self.result if isinstance(self.result, Reply) else None

    @property
    def first_token_s(self) -> float | None:
        arrivals = self.reply.arrivals if self.reply else None
        return arrivals[0].at - self.began_at if arrivals else None

    @property
    def total_s(self) -> float:
        return self.ended_at - self.began_at


class LoadGenerator:
    """If a run is cancelled, `outcomes` still has every request that had begun."""

    def __init__(self, max_concurrency: int | None) -> None:
        self.outcomes: list[RequestRecord] = []
        self.held_back = 0  # Requests that were due while the most allowed were under way.
        self.worst_lag_s = 0.0  # How long this process went without looking at the clock.
        self._max_concurrency = max_concurrency

    async def run(
        self, requests: Sequence[tuple[Kind, Send]], due_times_s: Sequence[float] | None
    ) -> None:
        """With due times, a slow server delays no later request and hides no wait by doing so."""
        room = asyncio.Semaphore(self._max_concurrency or len(requests))
        pulse = asyncio.create_task(self._watch_lag())
        bar = tqdm(total=len(requests), unit=" requests", leave=False, disable=None)
        started_at = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for number, (kind, send) in enumerate(requests):
                    due_at = started_at + due_times_s[number] if due_times_s else None
                    while due_at and (wait_s := due_at - time.perf_counter()) > 0:
                        await asyncio.sleep(wait_s)
                    task = tasks.create_task(self._one(kind, send, room, due_at))
                    task.add_done_callback(lambda _: bar.update())
        finally:
            pulse.cancel()
            bar.close()

    async def _one(
        self, kind: Kind, send: Send, room: asyncio.Semaphore, due_at: float | None
    ) -> None:
        began_at = due_at
        result: Reply | Failure = Failure("interrupted", "The run was stopped.")
        self.held_back += due_at is not None and room.locked()
        try:
            async with room:
                began_at = due_at or time.perf_counter()
                result = await send()
        except Failure as failure:
            result = failure
        finally:
            if began_at is not None:
                ended_at = result.ended_at if isinstance(result, Reply) else time.perf_counter()
                self.outcomes.append(RequestRecord(kind, began_at, ended_at, result))

    async def _watch_lag(self) -> None:
        while True:
            expected_at = time.perf_counter() + _PULSE_S
            await asyncio.sleep(_PULSE_S)
            self.worst_lag_s = max(self.worst_lag_s, time.perf_counter() - expected_at)
