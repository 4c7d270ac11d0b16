"""Runs the tiers as child processes, and restarts those that die."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tandem_core.api import api_keys
from tandem_core.errors import StartupError

_POLL_S = 0.1
_STOP_GRACE_S = 5.0
_MAX_FAILED_STARTS = 3
_RESTART_BACKOFF_S = 1.0

log = logging.getLogger(__name__)


@dataclass
class Child:
    """One replica: its command line, and the process that currently runs it."""

    name: str
    _arguments: Sequence[str]
    _listens_at: tuple[str, int]
    _api_key: str | None = field(default=None, repr=False)
    _variables: Mapping[str, str] = field(default_factory=dict)
    is_starting: bool = True
    has_ever_listened: bool = False
    failed_starts: int = 0

    @property
    def is_gateway(self) -> bool:
        return self._arguments[0] == "gateway"

    def start(self, scratch: Path) -> None:
        self.is_starting = True
        # Each process gets its own folder, so that the files of a killed one can be removed.
        self._folder = tempfile.mkdtemp(dir=scratch)
        # With -P, a file in the current folder cannot be imported in place of a module.
        command = [sys.executable, "-P", "-m", "tandem", *self._arguments]
        if self._arguments[0] != "decoder":  # The decoder stores no media.
            command.append(f"--spool-dir={self._folder}")
        self.process = subprocess.Popen(
            command,
            env=self._environment(),
            stdin=subprocess.PIPE,
            stdout=2,  # In a notebook, sys.stderr has no file descriptor.
            start_new_session=True,  # Ctrl-C must reach only the launcher, which stops the tiers.
        )

    def poll(self) -> str | None:
        """Returns how the process ended, or None if it runs. Also notices when it has started."""
        status = self.process.poll()
        if status is None:
            if self.is_starting and self._listens():
                self.is_starting = False
                self.has_ever_listened = True
                self.failed_starts = 0
            return None
        if self.is_starting:
            self.failed_starts += 1
        return f"signal {-status}" if status < 0 else f"status {status}"

    def ask_to_stop(self) -> None:
        """Closes standard input, which stops a tier that runs with --exit-with-stdin."""
        assert self.process.stdin is not None
        self.process.stdin.close()

    def reap(self) -> None:
        self.ask_to_stop()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _environment(self) -> Mapping[str, str]:
        """Only the gateway gets the API key. It is not an argument, as `ps` would show it."""
        others = {name: value for name, value in os.environ.items() if name != api_keys.VARIABLE}
        others |= self._variables
        return others if self._api_key is None else others | {api_keys.VARIABLE: self._api_key}

    def _listens(self) -> bool:
        with suppress(OSError), socket.create_connection(self._listens_at, timeout=1):
            return True
        return False


class Supervisor:
    def __init__(self, children: Sequence[Child], scratch: Path) -> None:
        self._children = children
        self._scratch = scratch
        self._started: list[Child] = []
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    @property
    def all_have_listened(self) -> bool:
        return all(child.has_ever_listened for child in self._children)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            for child in self._children:
                child.start(self._scratch)
                self._started.append(child)
            self._thread.start()
            yield
        finally:
            self.stop_restarting()
            self._stop_all()

    def poll(self) -> None:
        """Raises the error if the supervisor has given up. Otherwise sleeps for a short time."""
        if self._failure:
            raise self._failure
        time.sleep(_POLL_S)

    def forward(self, number: signal.Signals) -> None:
        """From now on, the children get this signal whenever this process does."""

        def send(*_: object) -> None:
            for child in self._started:
                if not child.is_starting:  # A starting tier may have no handler yet.
                    child.process.send_signal(number)

        signal.signal(number, send)

    def drain_gateways(self) -> None:
        """The other tiers keep running, because the open requests still need them."""
        self.stop_restarting()
        gateways = [child.process for child in self._started if child.is_gateway]
        for process in gateways:
            process.terminate()
        for process in gateways:
            process.wait()

    def stop_restarting(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        try:
            while not self._stopped.wait(_POLL_S):
                for child in self._children:
                    if ending := child.poll():
                        self._restart(child, ending)
        except Exception as error:
            self._failure = error
            self._stop_all()

    def _restart(self, child: Child, ending: str) -> None:
        if not child.has_ever_listened or child.failed_starts >= _MAX_FAILED_STARTS:
            raise StartupError(
                f"The {child.name} stopped with {ending} before it could serve. Its reason is "
                "above. The other processes are stopped too."
            )
        log.warning("The %s stopped with %s. Starting it again", child.name, ending)
        child.reap()
        if not self._stopped.wait(child.failed_starts * _RESTART_BACKOFF_S):
            child.start(self._scratch)

    def _stop_all(self) -> None:
        try:
            # Stop the gateway first, or it would report the other tiers as lost.
            for is_gateway in (True, False):
                children = [child for child in self._started if child.is_gateway == is_gateway]
                for child in children:
                    child.ask_to_stop()
                deadline = time.monotonic() + _STOP_GRACE_S
                with suppress(subprocess.TimeoutExpired):
                    for child in children:
                        child.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._started:
                child.reap()
