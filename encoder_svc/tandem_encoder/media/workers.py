"""A pool of processes that read media. Each can be killed without harming the others.

The standard library's pools break when one process dies, and they import the parent's `__main__`.
"""

import asyncio
import logging
import mmap
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, cast

from tandem_core.contract import GB
from tandem_core.errors import InvalidMedia, MediaTooLarge, TandemError, Unavailable
from tandem_core.runtime import cgroups
from tandem_core.runtime.fairness import FairSemaphore

P = ParamSpec("P")
T = TypeVar("T")

_START_TIMEOUT_S = 60
# Measured peaks: 1.1 GB for an RGBA PNG and 2.6 GB for a progressive, rotated JPEG, both of 250
# megapixels; 2.6 GB for 8K HDR H.264 with four threads; 3.3 GB for a lossless WebP of 200.
_DEFAULT_MEMORY_GB = 6.0
_WATCH_EVERY_S = 0.02
# After this time, the process of a cancelled call is killed. A restart takes about as long.
_GRACE_S = 0.5
_PIPE_CLOSED = (EOFError, OSError, pickle.UnpicklingError)

log = logging.getLogger(__name__)


class _WorkerFailed(Exception):
    """The file or the worker may be the cause. `error` is the answer if it is the file."""

    def __init__(self, error: TandemError) -> None:
        self.error = error


class WorkerPool:
    """Serves tenants in turn. One spare worker starts when a tenant finds all others busy."""

    def __init__(self, count: int, timeout_s: float, memory_gb: float | None = None) -> None:
        self.count = count
        self._timeout_s = timeout_s
        # A worker must meet its own limit first. The container's limit can kill every process.
        halves_gb = (limit / 2 / GB for limit in cgroups.memory_limits())
        self._memory_gb = memory_gb or min([_DEFAULT_MEMORY_GB, *halves_gb])
        self._workers = [_Worker() for _ in range(count)]
        self._idle = deque(self._workers)
        self._turns = FairSemaphore(count, spare=1)
        self._open = False

    async def __aenter__(self) -> Self:
        try:
            for worker in self._workers:
                worker.restart()
            for worker in self._workers:
                await worker.wait_until_ready()
        except BaseException:
            await self.__aexit__()
            raise
        self._open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a module-level function in a worker. The timeout starts when one is free.

        If the worker dies, freezes or grows too large, the call is made again in a new process.
        """
        call = pickle.dumps(partial(function, *args, **kwargs))
        self._check_open()
        async with self._taking_worker() as worker:
            try:
                return cast(T, await self._call(worker, call))
            except _WorkerFailed as failure:
                log.warning("A media worker failed, so a new one tries again: %s", failure.error)
                worker.restart()
            try:
                return cast(T, await self._call(worker, call))
            except _WorkerFailed as failure:
                worker.restart()
                raise failure.error from None

    @asynccontextmanager
    async def _taking_worker(self) -> AsyncIterator["_Worker"]:
        async with self._turns.take():
            self._check_open()
            if not self._idle:
                self._workers.append(_Worker())
                self._idle.append(self._workers[-1])
            worker = self._idle.popleft()
            try:
                yield worker
            finally:
                self._idle.append(worker)

    async def _call(self, worker: "_Worker", call: bytes) -> Any:
        await worker.wait_until_ready()
        self._check_open()
        try:
            async with asyncio.timeout(self._timeout_s):
                result, error = await worker.exchange(call, self._memory_gb * GB)
        except TimeoutError:
            failure: TandemError = MediaTooLarge(
                f"Reading it took over the limit of {self._timeout_s:g} s. Ask for fewer "
                "frames or a shorter window, or raise --media-timeout."
            )
        except MemoryError:
            failure = MediaTooLarge(
                f"Reading it takes over the limit of {self._memory_gb:.3g} GB of memory. Send a "
                "smaller one, or raise --media-worker-gb."
            )
        except _PIPE_CLOSED:
            failure = InvalidMedia(
                "The decoder crashed on it twice: it is damaged, or needs too much memory."
            )
        else:
            if error is None:
                return result
            if not isinstance(error, MemoryError):
                raise error
            failure = MediaTooLarge("There is not enough memory to read it. Send a smaller one.")
        self._check_open()
        raise _WorkerFailed(failure)

    def _check_open(self) -> None:
        if not self._open:
            raise Unavailable("The media workers are not running.")


class _Worker:
    """A process that can be replaced, and one thread that does all the blocking I/O with it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "media-worker")
        self._process: _Process | None = None
        self._abandoned: Future[Any] | None = None  # A call that failed, or was cancelled.
        self._grace: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        self._kill()
        self._process = _Process()
        self._ready_message = self._thread.submit(self._process.receive)

    async def wait_until_ready(self) -> None:
        if self._abandoned and not self._abandoned.done():
            ending = asyncio.wrap_future(self._abandoned)
            # Retrieve any exception, so that asyncio does not log it as unhandled.
            ending.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            await asyncio.wait([ending])
        self._end_abandoned()
        # Replace a process that died while idle, so that the next file is not blamed for it.
        if self._process is None or self._process.popen.poll() is not None:
            self.restart()
        if self._ready_message.done() and self._ready_message.exception() is None:
            return
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await asyncio.shield(asyncio.wrap_future(self._ready_message))
        except (TimeoutError, *_PIPE_CLOSED):
            self._kill()
            raise Unavailable("A media worker did not start.") from None

    async def exchange(self, call: bytes, max_bytes: float) -> Any:
        """Sends a call and returns the answer. If no answer comes, the process is replaced.

        Raises MemoryError if the process grew past `max_bytes`.
        """
        process = self._process
        assert process is not None
        answer = self._thread.submit(process.exchange, call)
        process.watch(answer, max_bytes)
        try:
            return await asyncio.wrap_future(answer)
        except BaseException as error:
            if self._process is process:  # Otherwise it was closed meanwhile.
                self._abandoned = answer
                self._grace = asyncio.get_running_loop().call_later(
                    0 if answer.done() else _GRACE_S, self._end_abandoned
                )
            if process.grew_too_large and isinstance(error, _PIPE_CLOSED):
                raise MemoryError from None
            raise

    def _end_abandoned(self) -> None:
        answer, self._abandoned = self._abandoned, None
        if self._grace:
            self._grace.cancel()
        if answer is None or answer.cancelled():
            return  # A cancelled call was never sent to the process.
        if not answer.done() or answer.exception():
            self.restart()

    async def close(self) -> None:
        self._kill()
        await asyncio.to_thread(self._thread.shutdown)

    def _kill(self) -> None:
        self._abandoned = None
        if self._process is not None:
            self._process.popen.kill()
            self._thread.submit(self._process.reap)
            self._process = None


class _Process:
    def __init__(self) -> None:
        # asyncio's subprocesses are not used: uvloop forks, which is slow with a large heap.
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "tandem_encoder.media.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # So Ctrl-C does not reach it, even while Python is starting.
        )
        assert self.popen.stdin is not None and self.popen.stdout is not None
        self._calls, self._answers = self.popen.stdin, self.popen.stdout
        self.grew_too_large = False

    def watch(self, answer: Future[Any], max_bytes: float) -> None:
        """Until the answer comes, kills the process if it is stopped or too large. Linux only.

        An rlimit is not used, because some decoders would take a failed allocation for damage.
        """

        def look() -> None:
            with suppress(OSError, IndexError):
                if answer.done() or self.popen.poll() is not None:
                    return
                fields = Path(f"/proc/{self.popen.pid}/stat").read_text().rpartition(")")[2].split()
                state, resident_pages = fields[0], int(fields[21])
                self.grew_too_large = resident_pages * mmap.PAGESIZE > max_bytes
                if self.grew_too_large or state == "T":
                    self.popen.kill()
                else:
                    self.watch(answer, max_bytes)

        asyncio.get_running_loop().call_later(_WATCH_EVERY_S, look)

    def exchange(self, call: bytes) -> Any:
        pickle.dump(call, self._calls)
        self._calls.flush()
        return self.receive()

    def receive(self) -> Any:
        # Unpickling from the pipe reads large arrays with no extra copy, and releases the GIL.
        return pickle.load(self._answers)

    def reap(self) -> None:
        self.popen.wait()
        self._answers.close()
        with suppress(BrokenPipeError):
            self._calls.close()
