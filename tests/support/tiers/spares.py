"""Forks a tier's child processes in advance: its media workers, or its tensor-parallel ranks.

A new process would spend seconds on imports. The children are forked before the tier has any
thread, and wait until the tier calls Popen. When none is left, the tier starts real processes.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace


class PreforkedProcess:
    """The part of Popen that the tiers use. The child calls `work` with Popen's command."""

    def __init__(self, work):
        (childs_stdin, stdin), (stdout, childs_stdout) = os.pipe(), os.pipe()
        self.pid = os.fork()
        for unused in (childs_stdin, childs_stdout) if self.pid else (stdin, stdout):
            os.close(unused)
        if not self.pid:
            _run_child(work, childs_stdin, childs_stdout)
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self._status, self._reaping = None, threading.Lock()

    def start(self, command, env=None, **_):
        self.stdin.write(json.dumps([command, dict(env or os.environ)]).encode() + b"\n")
        self.stdin.flush()
        return self

    def poll(self):
        with self._reaping:
            if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
            return self._status

    def wait(self):
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return self.poll()

    def kill(self):
        with self._reaping:
            if self._status is None:
                os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()


def provide(tier, flags):
    """Runs in a forked tier. `flags` are the flags that the test gave the tier."""
    from tandem_decoder.worker import ranks
    from tandem_encoder.media import worker_main, workers

    if tier == "encoder":
        _patch_popen(workers, flags.get("media_workers", 2), lambda _: worker_main.main())
    if tier == "decoder":
        _patch_popen(
            ranks, flags.get("tp", 1) - 1, lambda command: ranks._follow_parent(command[-1])
        )


def _patch_popen(module, count, work):
    unused = [PreforkedProcess(work) for _ in range(count)]

    class Popen(subprocess.Popen):  # A class, since annotations subscript it.
        def __new__(cls, *arguments, **options):
            start = unused.pop(0).start if unused else subprocess.Popen
            return start(*arguments, **options)

    module.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": Popen})


def _run_child(work, stdin, stdout):
    try:
        os.dup2(stdin, sys.stdin.fileno())
        os.dup2(stdout, 1)
        if line := sys.stdin.buffer.readline():
            command, environment = json.loads(line)
            os.environ.update(environment)
            work(command)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
