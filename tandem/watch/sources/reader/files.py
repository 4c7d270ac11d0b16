"""Reads a local file, which a recorder may still be writing."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import av

from tandem.watch.sources.reader.demux import FORMATS, Frame, frames_of, open_input
from tandem.watch.sources.reader.messages import HEARTBEAT_S, Alive, Ask, AtEnd, ReadError
from tandem.watch.sources.reader.mp4 import layout_of

_OPTIONS = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
_POLL_S = 0.2
_CHECKED_BYTES = 32


def frames_in(path: str, ask: Ask, *, may_grow: bool) -> Iterator[Frame]:
    # Open by descriptor, so that FFmpeg cannot take the name for a URL or a pattern.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        growing = _GrowingFile(file, path, ask)
        while may_grow and (layout := layout_of(file)) == "unfinished" and growing.wait():
            pass
        source = growing if may_grow and layout == "stream" else file
        try:
            with open_input(source, _OPTIONS) as container:
                asked_at = time.monotonic()
                for frame in frames_of(container, is_live=False):
                    frame.packet.is_corrupt |= growing.has_ended and growing.stops_mid_packet
                    yield frame
                    if time.monotonic() - asked_at >= HEARTBEAT_S:
                        ask(Alive())
                        asked_at = time.monotonic()
        except (av.FFmpegError, OSError) as error:
            if growing.is_replaced:
                pass
            elif layout_of(file) == "unfinished":
                raise ReadError("The file is empty, or its recording was never finished.") from None
            else:
                raise ReadError(f"The file is damaged, or is no video: {error.strerror}.") from None
        if growing.is_replaced:
            raise ReadError("The file was replaced.", "replaced")


class _GrowingFile:
    """Waits at the end of the file. It has no `seek`, so FFmpeg reads it as a stream."""

    def __init__(self, file: BinaryIO, path: str, ask: Ask) -> None:
        self._descriptor, self._path, self._ask = file.fileno(), Path(path), ask
        self._offset, self._last_bytes = 0, b""
        self.is_replaced = self.has_ended = False

    @property
    def stops_mid_packet(self) -> bool:
        """MPEG-TS packets have a fixed size. A partial one is the only sign of a partial frame."""
        return os.pread(self._descriptor, 1, 0) == b"G" and self._offset % 188 != 0

    def read(self, size: int) -> bytes:
        while not self.has_ended:
            # A file can be truncated and grow again between two reads, so its size tells nothing.
            known = len(self._last_bytes)
            data = os.pread(self._descriptor, known + size, self._offset - known)
            if not data.startswith(self._last_bytes):
                self.is_replaced = self.has_ended = True
            elif len(data) > known:
                self._offset += len(data) - known
                self._last_bytes = data[-_CHECKED_BYTES:]
                return data[known:]
            else:
                self.has_ended = not self.wait()
        return b""

    def wait(self) -> bool:
        """Returns False if no more bytes will come."""
        with suppress(FileNotFoundError):  # The open file can still be read.
            self.is_replaced = not os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        if self.is_replaced or not self._ask(AtEnd()):
            return False
        time.sleep(_POLL_S)
        return True
