"""Reads FFmpeg's log, for the facts that PyAV gives in no other way."""

from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

Log = list[tuple[int, str, str]]  # Each message's level, source and text.


@contextmanager
def captured_log(level: int) -> Iterator[Log]:
    """Collects this thread's messages.

    No decoder with threads may run meanwhile. Its threads would wait for the GIL to log.
    """
    before = av.logging.get_level()
    av.logging.set_skip_repeated(False)  # Otherwise one file's messages could hide the next one's.
    av.logging.set_level(level)
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        av.logging.set_level(before)
