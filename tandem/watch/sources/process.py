"""The parent's side of a reader process."""

import asyncio
import pickle
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Self

from tandem.watch.sources.reader import main
from tandem.watch.sources.reader.messages import (
    HEARTBEAT_S,
    LENGTH_BYTES,
    Clip,
    Ended,
    Message,
    Task,
    encode,
)

# A working reader sends a message twice a second.
_DEADLINE_S = 30
_DEADLINE_AT_STOP_S = 5


class Reader:
    """Runs one task at a time. The process starts with the first, and again after a kill."""

    def __init__(self, clips: Path, stop: asyncio.Event) -> None:
        self._unfinished_clip = clips.absolute() / f"clip-{secrets.token_hex(6)}"
        self._stop = stop
        self._process: asyncio.subprocess.Process | None = None
        self._is_busy = False
        self._clip_count = 0
        self._silent_s = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()

    async def start(self, task: Task) -> None:
        if self._is_busy or (self._process and self._process.returncode is not None):
            await self.kill()
        if self._process is None:
            # The task goes through the pipe, because all users can see a command line.
            clip = self._unfinished_clip
            command = sys.executable, "-P", main.__file__, clip.parent, clip.name
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
            )
        self._is_busy, self._silent_s = True, 0
        self.reply(task)

    def reply(self, value: object = None) -> None:
        assert self._process and self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(encode(value))

    async def receive(self) -> Message | None:
        """Returns None after a moment without a message. Kills a reader that hangs."""
        assert self._process and self._process.stdout
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                length = int.from_bytes(await self._process.stdout.readexactly(LENGTH_BYTES))
            message: Message = pickle.loads(await self._process.stdout.readexactly(length))
        except asyncio.IncompleteReadError:
            status = await self._process.wait()
            await self.kill()
            return Ended(f"The reading process has died, with status {status}.")
        except TimeoutError:
            self._silent_s += HEARTBEAT_S
            if self._silent_s < (_DEADLINE_AT_STOP_S if self._stop.is_set() else _DEADLINE_S):
                return None
            await self.kill()
            return Ended(f"Reading has hung for {self._silent_s:g} s.")
        self._silent_s, self._is_busy = 0, not isinstance(message, Ended)
        return message

    def take(self, clip: Clip) -> Path:
        """Gives the clip's file a name of its own, and lets the reader go on."""
        self._clip_count += 1
        path = Path(f"{self._unfinished_clip}-{self._clip_count}{clip.suffix}")
        self._unfinished_clip.rename(path)
        self.reply()
        return path

    async def kill(self) -> None:
        process, self._process, self._is_busy = self._process, None, False
        if process is None:
            return
        with suppress(ProcessLookupError):
            process.kill()
        exited = asyncio.ensure_future(process.wait())
        try:
            # A process that waits for a dead network disk cannot die yet.
            await asyncio.wait([exited], timeout=_DEADLINE_AT_STOP_S)
        except asyncio.CancelledError:
            # If the loop closed before the process did, Python would print a traceback at exit.
            await asyncio.wait([exited], timeout=_DEADLINE_AT_STOP_S)
            raise
        finally:
            self._unfinished_clip.unlink(missing_ok=True)


async def pause(stop: asyncio.Event, seconds: float) -> None:
    """Returns early at a stop."""
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)
