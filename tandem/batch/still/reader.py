"""Reads pictures in child processes, because a damaged file can hang or crash a decoder."""

import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tandem.batch.still.compare import Scene

_START_TIMEOUT_S = 120


class NoPicture(Exception):
    """The file could not be decoded, or not in time. The message says why."""


class PictureReader:
    """Any thread may call it. Processes start when they are needed, and are used again."""

    def __init__(self, processes: int = 2, timeout_s: float = 60) -> None:
        self._timeout_s = timeout_s
        self._slots = threading.Semaphore(processes)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self.is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def scene(
        self, path: str | os.PathLike[str], start_s: float = 0, end_s: float | None = None
    ) -> "Scene | None":
        """Returns what `compare.is_still` needs, or None if something changes in the window."""
        scene: Scene | None = self._call("scene", Path(path).absolute(), start_s, end_s)
        return scene

    def thumbnail(self, path: str | os.PathLike[str], at_s: float = 0, side: int = 160) -> bytes:
        """Returns an upright JPEG of an image or a video, whose longer side is at most `side`."""
        jpeg: bytes = self._call("thumbnail", Path(path).absolute(), at_s, side)
        return jpeg

    def close(self) -> None:
        """Calls that are still running raise NoPicture."""
        with self._lock:
            self.is_closed = True
            for worker in self._busy:
                worker.process.kill()
            while self._idle:
                self._idle.pop().stop()

    def _call(self, name: str, *arguments: object) -> Any:
        with self._slots:
            worker = self._take_worker()
            has_answered = False
            try:
                result, error = worker.call(name, arguments, self._timeout_s)
                has_answered = True
            finally:
                with self._lock:
                    self._busy.remove(worker)
                    if has_answered and not self.is_closed:
                        self._idle.append(worker)
                    else:
                        worker.stop()
        if error:
            raise NoPicture(error.rstrip(".") + ".")
        return result

    def _take_worker(self) -> "_Worker":
        with self._lock:
            if self.is_closed:
                raise NoPicture("The reader is closed.")
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().stop()
            worker = self._idle.pop() if self._idle else _Worker()
            self._busy.add(worker)
            return worker


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._is_ready = False
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tandem.batch.still.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # The worker exits when this closes.
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent.
            )

    def call(self, name: str, arguments: tuple[object, ...], timeout_s: float) -> Any:
        try:
            if not self._is_ready:
                self._is_ready = bool(self._receive(_START_TIMEOUT_S))
            self._connection.send((name, arguments))
            return self._receive(timeout_s)
        except (EOFError, OSError) as error:
            raise NoPicture("The process that decodes the file has crashed.") from error

    def stop(self) -> None:
        with self.process, self._connection:
            self.process.kill()

    def _receive(self, timeout_s: float) -> Any:
        if not self._connection.poll(timeout_s):
            raise NoPicture(f"Decoding took over {timeout_s:g} s.")
        return self._connection.recv()
