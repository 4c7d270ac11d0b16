"""Runs a tier's command in a process forked from one that has already imported torch.

Those imports are nine tenths of a tiny model's start. tests/tandem/cli starts tiers from nothing.
"""

import multiprocessing.connection
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.support import patience
from tests.support.tiers import cues, spares

_TINY_BYTES = 50_000_000

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "tests.support.tiers.cluster",
        "tests.support.tiers.faults",
        "tests.support.tiers.preloaded",
    ]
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
    """The part of Popen that tests use. `prepare` runs in the child, before the command."""

    def __init__(self, arguments, flags, log, prepare=None):
        childs_stdin, self.stdin = _context.Pipe(duplex=False)
        orders = arguments, flags, log, childs_stdin, prepare, cues.folder()
        self._process = _context.Process(target=_run, args=orders)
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


def _run(arguments, flags, log, stdin, prepare, cue_folder):
    from tandem.__main__ import main

    os.dup2(stdin.fileno(), sys.stdin.fileno())
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    sys.argv = ["tandem", *arguments]
    os.environ.update(patience.PATIENT_VARIABLES)
    if sum(file.stat().st_size for file in Path(arguments[1]).iterdir()) < _TINY_BYTES:
        # A tiny model gains nothing from more threads, which would only spin as they wait.
        os.environ["TANDEM_THREADS"] = "1"
    spares.provide(arguments[0], flags)
    patience.widen_margins()
    cues.follow(cue_folder)
    if prepare:
        prepare()
    main()
