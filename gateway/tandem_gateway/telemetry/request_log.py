"""One line of JSON for each request, on standard error."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tandem_core.model.checkpoint import Json
from tandem_gateway.telemetry import metrics

_STDERR = 2
_LAST_LINES_S = 1.0

log = logging.getLogger(__name__)
_lines: queue.Queue[bytes | None] = queue.Queue(4096)


def is_on() -> bool:
    return log.isEnabledFor(logging.INFO)


def write(line: Json) -> None:
    try:
        _lines.put_nowait(json.dumps(line, separators=(",", ":")).encode() + b"\n")
    except queue.Full:
        metrics.DROPPED_LINES.inc()


@contextmanager
def writing() -> Iterator[None]:
    """A thread writes the lines. If standard error blocks, lines are lost but no request waits."""
    thread = threading.Thread(target=_write_lines, name="request log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        with suppress(queue.Full):
            _lines.put_nowait(None)
            thread.join(_LAST_LINES_S)


def _write_lines() -> None:
    while line := _lines.get():
        try:
            os.write(_STDERR, line)  # One write, so lines of other processes cannot mix in.
        except OSError:
            metrics.DROPPED_LINES.inc()
