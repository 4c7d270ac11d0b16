"""A media worker's process: it reads pickled calls from stdin, and answers each on stdout."""

import ctypes
import importlib
import os
import pickle
import signal
import sys
import traceback

from tandem_core.errors import TandemError

_PR_SET_PDEATHSIG = 1


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Die with the parent. The kernel sends the signal, so this works even when stuck in C code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Redirect stdout to stderr, so that a library's output cannot corrupt an answer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules["torch"] = None  # type: ignore[assignment]  # Makes importing it an error.
    importlib.import_module("tandem_encoder.media.reader")

    try:
        pickle.dump("ready", answers)
        while True:
            answers.flush()
            answers.write(_answer(pickle.load(sys.stdin.buffer)))
    except (EOFError, BrokenPipeError):
        os._exit(0)  # The parent is gone, and a normal exit would try to flush to it.


def _answer(call: bytes) -> bytes:
    """Runs a pickled call. Returns a pickled (result, None) or (None, error)."""
    failure: Exception
    try:
        return pickle.dumps((pickle.loads(call)(), None), pickle.HIGHEST_PROTOCOL)
    except TandemError as error:
        failure = error
    except MemoryError:
        failure = MemoryError()
    except Exception as error:
        # Some exceptions cannot be pickled, and pickling always drops the traceback.
        failure = RuntimeError(f"A media worker raised {type(error).__name__}.")
        failure.add_note(traceback.format_exc())
    return pickle.dumps((None, failure))


if __name__ == "__main__":
    main()
