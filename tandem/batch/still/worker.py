"""The child process of a `PictureReader`. Its argument is the descriptor of a connection."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tandem.batch.still.scenes import read_scene
from tandem.batch.still.thumbnails import make_thumbnail
from tandem.process.lifecycle import when_stdin_closes


def main() -> None:
    when_stdin_closes(lambda: os._exit(0))
    parent = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        parent.send("ready")
        while True:
            name, arguments = parent.recv()
            parent.send(_answer(name, arguments))


def _answer(name: str, arguments: tuple[Any, ...]) -> tuple[object, str | None]:
    try:
        return {"scene": read_scene, "thumbnail": make_thumbnail}[name](*arguments), None
    except Exception as error:  # Decoders raise errors of many types for a damaged file.
        return None, getattr(error, "strerror", None) or str(error) or type(error).__name__


if __name__ == "__main__":
    main()
