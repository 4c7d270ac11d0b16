"""Functions that the tests run inside media workers."""

import ctypes
import os
import sys
import time

from tandem_core.errors import InvalidRequest


def hang(pid_file):
    """Like a decoder stuck in C code, this never lets another Python thread run."""
    pid_file.with_suffix(".part").write_text(str(os.getpid()))
    pid_file.with_suffix(".part").rename(pid_file)
    ctypes.PyDLL(None).sleep(600)


def last_as_long_as(file):
    file.touch()
    while file.exists():
        time.sleep(0.01)


def fail_once(marker, failure):
    """Returns the ids of the process that failed and of this one."""
    if not marker.exists():
        marker.write_text(str(os.getpid()))
        failure()
    return int(marker.read_text()), os.getpid()


def grow(size):
    held = b"x" * size
    time.sleep(600)
    return len(held)


def refuse():
    raise InvalidRequest("Not so.", param="start_s")


def chatter():
    os.write(1, b"a library's warning\n")
    return "answer"


def import_torch():
    import torch  # noqa: F401


def main_module():
    return sys.modules["__main__"].__spec__.name
