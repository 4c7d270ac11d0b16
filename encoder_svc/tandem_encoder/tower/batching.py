"""Groups the waiting jobs of all requests into tower calls: tenants in turn, then by priority."""

import asyncio
import bisect
import logging
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tandem_core.runtime.fairness import current_owner
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.storage.embedding_cache import Embedding, Key
from tandem_encoder.storage.leases import LeasedUnit
from tandem_encoder.tower.scheduling import Priority

TowerInput = tuple[LeasedUnit, Pixels]
# Starts the tower on the inputs. It stops early if the event is set.
StartTower = Callable[[list[TowerInput], threading.Event], asyncio.Future[list[Embedding]]]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """Some units of one request."""

    tenant: bytes
    priority: Priority
    keys: set[Key]
    pixels: int
    runs_alone: bool
    call: "_Call | None" = None
    has_call: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, inputs: list[TowerInput]) -> list[Embedding] | None:
        """Returns None if a call failed that other jobs shared. The job must then run alone."""
        assert self.call is not None
        return await self.call.run(self, inputs)


class _Call:
    """One run of the tower. It starts when each of its jobs has given its inputs, or has left."""

    def __init__(self, jobs: list[_Job], start: StartTower, on_end: Callable[[], None]) -> None:
        self.keys = {key for job in jobs for key in job.keys}
        self.runs_alone = jobs[0].runs_alone
        self._jobs, self._start, self._on_end = set(jobs), start, on_end
        self._inputs: dict[_Job, list[TowerInput]] = {}
        self._outputs: asyncio.Future[list[Embedding]] | None = None
        self._has_ended, self._cancelled = asyncio.Event(), threading.Event()

    @property
    def is_over(self) -> bool:
        """A cancelled call counts until it stops, so no other request is blamed if it crashes."""
        return not self._jobs and (self._outputs is None or self._has_ended.is_set())

    async def run(self, job: _Job, inputs: list[TowerInput]) -> list[Embedding] | None:
        self._inputs[job] = inputs
        self._start_if_ready()
        await self._has_ended.wait()
        assert self._outputs is not None
        if self._outputs.exception() and len(self._inputs) > 1:
            return None
        owners = (owner for owner, units in self._inputs.items() for _ in units)
        outputs = zip(owners, self._outputs.result(), strict=True)
        return [embedding for owner, embedding in outputs if owner is job]

    def leave(self, job: _Job) -> None:
        self._jobs.remove(job)
        if self._outputs is None:
            self._inputs.pop(job, None)
            self._start_if_ready()
        elif not self._jobs:
            self._cancelled.set()

    def _start_if_ready(self) -> None:
        if self._jobs and len(self._inputs) == len(self._jobs):
            inputs = [each for units in self._inputs.values() for each in units]
            self._outputs = self._start(inputs, self._cancelled)
            self._outputs.add_done_callback(self._end)

    def _end(self, outputs: asyncio.Future[list[Embedding]]) -> None:
        if error := outputs.exception():
            # The frames hold the call's activations, and the next call needs that memory.
            traceback.clear_frames(error.__traceback__)
            if len(self._inputs) > 1 and self._jobs:
                log.warning("A shared tower call failed, so its requests now run alone: %r", error)
        self._has_ended.set()
        self._on_end()


class Batcher:
    def __init__(self, start: StartTower, pixels_per_call: int, concurrent_calls: int) -> None:
        self._start = start
        self._pixels_per_call = pixels_per_call
        self._concurrent_calls = concurrent_calls
        self._waiting: list[_Job] = []  # The lowest priority value first.
        self._calls: list[_Call] = []
        # Start-time fair queueing, in pixels. A tenant's next job starts where its last one ended.
        # A tenant that has been idle starts at the present, so it cannot save up time.
        self._virtual_time = 0
        self._next_start: dict[bytes, int] = {}

    @asynccontextmanager
    async def join_call(
        self, inputs: list[TowerInput], priority: Priority, *, runs_alone: bool
    ) -> AsyncIterator[_Job]:
        """Waits for a place in a call. Call the job's `run` at most once, with any of the inputs.

        With `runs_alone`, the tower does nothing else until the block ends.
        """
        keys = {unit.key for unit, _ in inputs}
        distinct = {id(pixels): pixels for _, pixels in inputs}  # A chain's units share theirs.
        area = sum(pixels.shape[1] * pixels.shape[2] for pixels in distinct.values())
        job = _Job(current_owner.get().tenant, priority, keys, area, runs_alone)
        bisect.insort(self._waiting, job, key=lambda each: each.priority)
        try:
            self._form_calls()
            await job.has_call.wait()
            yield job
        finally:
            if job.call:
                job.call.leave(job)
            else:
                self._waiting.remove(job)
            self._form_calls()

    def _form_calls(self) -> None:
        self._calls = [call for call in self._calls if not call.is_over]
        while len(self._calls) < self._concurrent_calls and (jobs := self._next_jobs()):
            call = _Call(jobs, self._start, self._form_calls)
            self._calls.append(call)
            for job in jobs:
                self._waiting.remove(job)
                self._record_start(job)
                job.call = call
                job.has_call.set()

    def _record_start(self, job: _Job) -> None:
        now = self._virtual_time = self._next_start.get(job.tenant, self._virtual_time)
        self._next_start[job.tenant] = now + job.pixels
        self._next_start = {tenant: at for tenant, at in self._next_start.items() if at > now}

    def _in_turn(self) -> list[_Job]:
        """The waiting jobs, in the order that gives every tenant the same number of pixels."""
        next_start, starts = dict(self._next_start), {}
        for job in self._waiting:
            starts[job] = next_start.get(job.tenant, self._virtual_time)
            next_start[job.tenant] = starts[job] + job.pixels
        return sorted(starts, key=starts.__getitem__)

    def _next_jobs(self) -> list[_Job]:
        """Stops at the first job that does not fit, so that later jobs cannot starve it."""
        if any(call.runs_alone for call in self._calls):
            return []
        jobs: list[_Job] = []
        keys, pixels = {key for call in self._calls for key in call.keys}, 0
        for job in self._in_turn():
            if job.runs_alone:
                return jobs if jobs or self._calls else [job]
            if not keys.isdisjoint(job.keys):
                continue  # Another job computes the same units. This one finds them in the cache.
            if jobs and pixels + job.pixels > self._pixels_per_call:
                break
            jobs.append(job)
            keys |= job.keys
            pixels += job.pixels
        return jobs
