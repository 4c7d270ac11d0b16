"""Works around two faults of PyAV, for every process that reads a video."""

from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer

# Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it is given this option.
# Version 19 accepts such a file, and no longer has the option.
ACCEPT_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)


def demux(
    container: InputContainer, stream: av.VideoStream
) -> "Iterator[av.Packet[av.VideoStream]]":
    """Yields the stream's packets. The caller may stop at any one.

    PyAV's own generator leaks about 160 bytes if it is dropped before its end. `yield from` closes
    it, which frees them.
    """
    yield from container.demux(stream)
