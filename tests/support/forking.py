"""Runs a tier's command in a process forked from one that has already imported torch.

Those imports are nine tenths of a tiny model's start. tests/commands starts tiers from nothing.
"""

import multiprocessing.connection
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "tests.support.preloaded", "tests.support.faults", __name__]
)


@dataclass
class WithEnvironment:
    """A tier's `prepare`."""

    variables: dict
    then: object = None

    def __call__(self):
        os.environ.update(self.variables)
        if self.then:
            self.then()


class Forked:
    """As much of Popen as the tests use. `prepare` runs in the child, before the command."""

    def __init__(self, arguments, log, prepare=None):
        childs_stdin, self.stdin = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run, args=(arguments, log, childs_stdin, prepare))
        self._process.start()
        childs_stdin.close()
        self._reaping = threading.Lock()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def poll(self):
        with self._reaping:
            return self._process.exitcode

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired("tandem", timeout)
        return status


def _run(arguments, log, stdin, prepare):
    from tandem.__main__ import main

    os.dup2(stdin.fileno(), sys.stdin.fileno())
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    sys.argv = ["tandem", *arguments]
    if prepare:
        prepare()
    main()
