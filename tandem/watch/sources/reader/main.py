"""A reader's process. Its arguments are a folder for clips, and the start of their names."""

import os
import pickle
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

# A reader that hangs cannot notice that its parent has died. The kernel then ends it.
_HANG_S = 60


def main() -> None:
    # The parent decides when to stop, so that it can still get the partial window.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Skip tandem/__init__.py. It imports gRPC, which would double the memory for each camera.
    sys.modules["tandem"] = package = ModuleType("tandem")
    package.__path__ = [str(Path(__file__).parents[3])]
    from tandem.watch.sources.reader import messages, session

    folder, prefix = Path(sys.argv[1]), sys.argv[2]
    to_parent = os.dup(1)
    os.dup2(2, 1)  # So a library's output cannot corrupt a message.

    def ask(message: messages.Message | None) -> Any:
        signal.alarm(0)
        try:
            if message is not None:
                os.write(to_parent, messages.encode(message))
            length = int.from_bytes(sys.stdin.buffer.read(messages.LENGTH_BYTES))
            reply = pickle.loads(sys.stdin.buffer.read(length))
        except (EOFError, BrokenPipeError):  # The parent has died.
            for clip in folder.glob(f"{prefix}*"):
                clip.unlink(missing_ok=True)
            os._exit(0)
        signal.alarm(_HANG_S)
        return reply

    task = ask(None)
    while True:
        task = ask(session.read(task, folder / prefix, ask))


if __name__ == "__main__":
    main()
