import asyncio
import functools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import uvloop

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge, Unavailable
from tandem_core.runtime import cgroups
from tandem_core.runtime.fairness import Owner, current_owner
from tandem_encoder.media.reader import probe
from tandem_encoder.media.types import FrameOptions, MediaLimits
from tandem_encoder.media.workers import WorkerPool
from tests import ROOT
from tests.encoder.media import jobs
from tests.support.media.drawing import film
from tests.support.patience import PATIENCE_S, eventually


def on_uvloop(test):
    return functools.wraps(test)(lambda **fixtures: uvloop.run(test(**fixtures)))


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def hanging(workers, pid_file):
    task = asyncio.create_task(workers.run(jobs.hang, pid_file))
    await asyncio.to_thread(eventually, pid_file.exists)
    return task, int(pid_file.read_text())


@on_uvloop
async def test_results_and_errors_come_back_whole_from_one_lasting_worker(upload):
    clip = upload(film(20))
    async with WorkerPool(1, PATIENCE_S) as workers:
        pid = await workers.run(os.getpid)
        probed = await workers.run(probe, clip.file, None, FrameOptions(), MediaLimits())
        assert {probed} == {clip.probe()}
        assert np.array_equal(await workers.run(np.arange, 5_000_000), np.arange(5_000_000))
        assert await workers.run(jobs.chatter) == "answer"
        with pytest.raises(InvalidRequest, match="Not so") as refusal:
            await workers.run(jobs.refuse)
        assert refusal.value.param == "start_s"
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            await workers.run(divmod, 1, 0)
        os.kill(pid, signal.SIGINT)
        assert await workers.run(os.getpid) == pid != os.getpid()
    assert not psutil.pid_exists(pid)


@on_uvloop
async def test_a_worker_has_neither_torch_nor_its_parents_main():
    async with WorkerPool(1, PATIENCE_S) as workers:
        assert await workers.run(jobs.main_module) == "tandem_encoder.media.worker_main"
        with pytest.raises(RuntimeError, match="ModuleNotFoundError"):
            await workers.run(jobs.import_torch)


@on_uvloop
async def test_a_job_past_its_deadline_is_killed_and_those_in_line_are_unharmed():
    async with WorkerPool(1, PATIENCE_S) as workers:
        pid = await workers.run(os.getpid)
        workers._timeout_s = 1  # Only for the job that hangs. The next waits for a new process.
        late = asyncio.create_task(workers.run(time.sleep, 600))
        following = asyncio.create_task(workers.run(abs, -3))
        with pytest.raises(MediaTooLarge, match=r"1 s.*--media-timeout"):
            await late
        workers._timeout_s = PATIENCE_S
        assert await following == 3
        assert not psutil.pid_exists(pid)


@on_uvloop
async def test_cancelling_kills_the_job_and_frees_its_place(tmp_path):
    async with WorkerPool(1, 600) as workers:
        task, pid = await hanging(workers, tmp_path / "pid")
        task.cancel()
        assert await workers.run(abs, -3) == 3
        assert task.cancelled() and not psutil.pid_exists(pid)


@on_uvloop
async def test_cancelling_a_short_job_costs_no_new_process_and_mixes_up_no_answer(
    monkeypatch, tmp_path
):
    monkeypatch.setattr("tandem_encoder.media.workers._GRACE_S", PATIENCE_S)
    async with WorkerPool(1, 600) as workers:
        pid = await workers.run(os.getpid)
        task = asyncio.create_task(workers.run(jobs.last_as_long_as, file := tmp_path / "file"))
        await asyncio.to_thread(eventually, file.exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        file.unlink()
        assert await workers.run(os.getpid) == pid


@on_uvloop
async def test_a_crash_fails_its_own_job_and_no_other(tmp_path):
    async with WorkerPool(2, 600) as workers:
        neighbour, pid = await hanging(workers, tmp_path / "pid")
        with pytest.raises(InvalidMedia, match="crashed"):
            await workers.run(signal.raise_signal, signal.SIGKILL)
        assert await workers.run(abs, -3) == 3
        assert not neighbour.done() and not is_dead(pid)
    with pytest.raises(Unavailable):
        await neighbour
    assert not psutil.pid_exists(pid)


FAILURES = {
    "killed": functools.partial(signal.raise_signal, signal.SIGKILL),
    "frozen": functools.partial(signal.raise_signal, signal.SIGSTOP),
    "over its memory": functools.partial(jobs.grow, 300_000_000),
    "out of memory": functools.partial(bytearray, 1 << 60),
}
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="workers are watched through /proc")


@needs_proc
@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
@on_uvloop
async def test_a_job_whose_worker_fails_once_is_answered_by_a_new_worker(tmp_path, failure):
    async with WorkerPool(1, 6000, memory_gb=0.25) as workers:
        failed, answered = await workers.run(jobs.fail_once, tmp_path / "marker", failure)
        assert failed != answered and is_dead(failed)


@needs_proc
@pytest.mark.parametrize(("flag", "container_gb"), [(0.25, 0.1), (None, 0.5)])
@on_uvloop
async def test_a_job_that_needs_too_much_memory_is_told_the_limit(monkeypatch, flag, container_gb):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [container_gb * 10**9])
    async with WorkerPool(1, 6000, memory_gb=flag) as workers:
        with pytest.raises(MediaTooLarge, match=r"0.25 GB of memory.*--media-worker-gb"):
            await workers.run(jobs.grow, 300_000_000)


@on_uvloop
async def test_a_tenant_whose_files_stall_every_worker_does_not_hold_up_another(tmp_path):
    async with WorkerPool(1, 6000) as workers:
        current_owner.set(Owner(b"a", "1"))
        stalled, _ = await hanging(workers, tmp_path / "pid")
        waiting = asyncio.create_task(workers.run(abs, -1))
        current_owner.set(Owner(b"b", "2"))
        assert await asyncio.wait_for(workers.run(abs, -3), PATIENCE_S) == 3
        assert not waiting.done()
        stalled.cancel()
        assert await waiting == 1


@on_uvloop
async def test_a_worker_that_died_while_idle_is_not_blamed_on_the_next_file():
    async with WorkerPool(1, PATIENCE_S) as workers:
        pid = await workers.run(os.getpid)
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert await workers.run(abs, -3) == 3


PARENT = """
import asyncio, pathlib, sys
from tandem_encoder.media.workers import WorkerPool
from tests.encoder.media import jobs

async def main():
    async with WorkerPool(1, 600) as workers:
        await workers.run(jobs.hang, pathlib.Path(sys.argv[1]))

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's parent-death signal")
def test_a_busy_worker_dies_with_a_parent_that_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    command = [sys.executable, "-c", PARENT, pid_file]
    with subprocess.Popen(command, cwd=ROOT) as parent:
        try:
            eventually(pid_file.exists)
        finally:
            parent.kill()
    eventually(lambda: is_dead(int(pid_file.read_text())))
