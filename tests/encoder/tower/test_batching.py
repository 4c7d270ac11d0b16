"""Which jobs share a tower call. The test acts as the tower, and ends each call itself."""

import asyncio
import functools
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tandem_core.runtime.fairness import Owner, current_owner
from tandem_encoder.tower.batching import Batcher


def in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def settle():
    """Nothing here uses a thread or a timer, so a fixed number of turns runs all ready work."""
    for _ in range(20):
        await asyncio.sleep(0)


class Tower:
    """A unit is a letter, and has one pixel. Its embedding is the capital letter."""

    def __init__(self, pixels_per_call, concurrent_calls=1):
        self.calls = []
        self.batcher = Batcher(self._start, pixels_per_call, concurrent_calls)

    @property
    def started(self):
        return [call.units for call in self.calls]

    def _start(self, inputs, cancelled):
        units = "".join(unit.key for unit, _ in inputs)
        future = asyncio.get_running_loop().create_future()
        self.calls.append(SimpleNamespace(units=units, future=future, cancelled=cancelled))
        return future

    async def submit(self, units, priority=0, *, runs_alone=False, before_run=None, tenant=b""):
        inputs = [(SimpleNamespace(key=key), np.empty((1, 1, 1, 3))) for key in units]

        async def work():
            current_owner.set(Owner(tenant))
            async with self.batcher.join_call(inputs, (priority, 0), runs_alone=runs_alone) as job:
                if before_run:
                    await before_run.wait()
                return await job.run(inputs)

        task = asyncio.create_task(work())
        await settle()
        return task

    async def end(self, units, error=None):
        [call] = [call for call in self.calls if call.units == units and not call.future.done()]
        if error:
            call.future.set_exception(error)
        else:
            call.future.set_result(list(units.upper()))
        await settle()


@in_event_loop
async def test_waiting_jobs_share_a_bounded_call_and_each_gets_its_own_embeddings():
    tower = Tower(pixels_per_call=4)
    jobs = [await tower.submit(units) for units in ("a", "bc", "d", "ef", "ghijk")]
    assert tower.started == ["a"]
    for call in ("a", "bcd", "ef", "ghijk"):
        await tower.end(call)
    assert ["".join(job.result()) for job in jobs] == ["A", "BC", "D", "EF", "GHIJK"]


@in_event_loop
async def test_without_a_budget_each_job_has_its_own_call():
    tower = Tower(pixels_per_call=0)
    for unit in "abc":
        await tower.submit(unit)
    await tower.end("a")
    assert tower.started == ["a", "b"]


@in_event_loop
async def test_jobs_go_by_priority_and_a_small_one_does_not_pass_a_large_one():
    tower = Tower(pixels_per_call=3)
    for units, priority in ("a", 0), ("b", 3), ("cde", 2), ("f", 1):
        await tower.submit(units, priority)
    for call in ("a", "f", "cde"):
        await tower.end(call)
    assert tower.started == ["a", "f", "cde", "b"]


@in_event_loop
async def test_a_second_call_overlaps_the_first_and_a_third_waits():
    tower = Tower(pixels_per_call=4, concurrent_calls=2)
    for unit in "abcd":
        await tower.submit(unit)
    assert tower.started == ["a", "b"]
    await tower.end("b")
    assert tower.started == ["a", "b", "cd"]


@in_event_loop
async def test_a_job_that_runs_alone_waits_for_an_empty_tower_and_keeps_it_empty():
    tower = Tower(pixels_per_call=9, concurrent_calls=2)
    for unit in "abc":
        await tower.submit(unit)
    for unit in "de":
        await tower.submit(unit, runs_alone=True)
    await tower.submit("f")
    for call, started in ("a", "abc"), ("b", "abc"), ("c", "abcd"), ("d", "abcde"), ("e", "abcdef"):
        await tower.end(call)
        assert tower.started == list(started)


@in_event_loop
async def test_a_unit_is_in_one_call_at_a_time_and_its_duplicate_blocks_nobody():
    tower = Tower(pixels_per_call=9, concurrent_calls=2)
    for units in ("a", "ab", "c", "d", "d"):
        await tower.submit(units)
    assert tower.started == ["a", "c"]
    await tower.end("a")
    assert tower.started == ["a", "c", "abd"]


@in_event_loop
async def test_a_shared_call_stops_only_when_all_its_jobs_are_cancelled():
    tower = Tower(pixels_per_call=2)
    _, b, c, d, e, f, _ = [await tower.submit(unit) for unit in "abcdefg"]
    await tower.end("a")
    b.cancel()
    f.cancel()  # This one is still waiting.
    await settle()
    assert not tower.calls[-1].cancelled.is_set()
    await tower.end("bc")
    assert c.result() == ["C"]

    d.cancel()
    e.cancel()
    await settle()
    # The next call waits until this one has stopped, so it is not blamed if this one crashes.
    assert tower.calls[-1].cancelled.is_set() and tower.started == ["a", "bc", "de"]
    await tower.end("de", asyncio.CancelledError())
    assert tower.started[-1] == "g"


@in_event_loop
async def test_a_call_starts_without_a_job_that_left_before_it_gave_its_inputs():
    tower = Tower(pixels_per_call=9)
    await tower.submit("a")
    late = await tower.submit("b", before_run=asyncio.Event())
    await tower.submit("c")
    await tower.end("a")
    assert tower.started == ["a"]
    late.cancel()
    await settle()
    assert tower.started == ["a", "c"]


@in_event_loop
async def test_only_a_job_that_had_the_call_to_itself_gets_its_error():
    tower = Tower(pixels_per_call=9)
    alone, *sharing = [await tower.submit(unit) for unit in "abc"]
    for call in ("a", "bc"):
        await tower.end(call, RuntimeError("out of memory"))
    assert [job.result() for job in sharing] == [None, None]
    with pytest.raises(RuntimeError, match="out of memory"):
        alone.result()


@in_event_loop
async def test_the_activations_of_a_failed_call_are_freed_before_its_jobs_run_again():
    def run_out_of_memory():
        activations = np.empty(1)
        references.append(weakref.ref(activations))
        raise MemoryError

    tower, references = Tower(pixels_per_call=9), []
    for unit in "abc":
        await tower.submit(unit)
    await tower.end("a")
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(run_out_of_memory).exception()
    await tower.end("bc", error)
    assert references[0]() is None


@in_event_loop
async def test_tenants_get_equal_pixels_whatever_their_priorities_and_save_up_no_time():
    tower = Tower(pixels_per_call=0)
    for priority, units in enumerate(["ab", "cd", "ef", "gh", "ij"]):
        await tower.submit(units, priority, tenant=b"floods")
    await tower.end("ab")
    for units in "wxyz":
        await tower.submit(units, priority=99, tenant=b"comes late")
    for _ in range(7):
        await tower.end(tower.started[-1])
    assert tower.started == ["ab", "cd", "w", "x", "ef", "y", "z", "gh", "ij"]
