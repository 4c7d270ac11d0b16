"""A pool of processes that read media. Each can be killed without harming the others.

The standard library's pools break when one process dies, and they import the parent's `__main__`.
"""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar, cast

from tandem_core.errors import InvalidMedia, MediaTooLarge, Unavailable

P = ParamSpec("P")
T = TypeVar("T")

_START_TIMEOUT_S = 60
# After this time, the process of a cancelled call is killed. A restart takes about as long.
_GRACE_S = 0.5
_PIPE_CLOSED = (EOFError, OSError, pickle.UnpicklingError)


class WorkerPool:
    def __init__(self, count: int, timeout_s: float) -> None:
        self.count = count
        self._timeout_s = timeout_s
        self._workers = [_Worker() for _ in range(count)]
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()
        self._open = False

    async def __aenter__(self) -> Self:
        try:
            for worker in self._workers:
                worker.restart()
            for worker in self._workers:
                await worker.wait_until_ready()
                self._idle.put_nowait(worker)
        except BaseException:
            await self.__aexit__()
            raise
        self._open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a module-level function in a worker. The timeout starts when one is free."""
        call = pickle.dumps(partial(function, *args, **kwargs))
        self._check_open()
        worker = await self._idle.get()
        try:
            self._check_open()
            await worker.wait_until_ready()
            result, error = await self._exchange(worker, call)
        finally:
            self._idle.put_nowait(worker)
        if error is not None:
            raise error
        return cast(T, result)

    async def _exchange(self, worker: "_Worker", call: bytes) -> Any:
        self._check_open()
        try:
            async with asyncio.timeout(self._timeout_s):
                return await worker.exchange(call)
        except TimeoutError:
            raise MediaTooLarge(
                f"Reading it took over the limit of {self._timeout_s:g} s. Ask for fewer "
                "frames or a shorter window, or raise --media-timeout."
            ) from None
        except _PIPE_CLOSED:
            self._check_open()
            raise InvalidMedia(
                "The decoder crashed on it: it is damaged, or needs too much memory."
            ) from None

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

    async def exchange(self, call: bytes) -> Any:
        """Sends a call and returns the answer. If no answer comes, the process is replaced."""
        process = self._process
        assert process is not None
        answer = self._thread.submit(process.exchange, call)
        try:
            return await asyncio.wrap_future(answer)
        except BaseException:
            if self._process is process:  # Otherwise it was closed meanwhile.
                self._abandoned = answer
                self._grace = asyncio.get_running_loop().call_later(
                    0 if answer.done() else _GRACE_S, self._end_abandoned
                )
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
