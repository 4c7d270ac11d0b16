"""Keeps tiers running as child processes, and starts again those that die."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem_core.api import api_keys
from tandem_core.errors import StartupError

_POLL_S = 0.1
_STOP_GRACE_S = 5.0
_FAILED_STARTS_IN_A_ROW = 3
_PAUSE_AFTER_A_FAILED_START_S = 1.0

log = logging.getLogger(__name__)


class Child:
    """One replica: a command, and whichever process is running it now."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        listens_at: tuple[str, int],
        api_key: str | None = None,
    ) -> None:
        self.name = name
        self.has_ever_listened = False
        self.failed_starts = 0
        self._arguments = arguments
        self._listens_at = listens_at
        self._api_key = api_key
        self.is_starting = True

    def start(self, scratch: Path) -> None:
        self.is_starting = True
        self._folder = tempfile.mkdtemp(dir=scratch)  # What a killed process leaves goes with it.
        tier, model, *flags = self._arguments
        spool = [f"--spool-dir={self._folder}"] * (tier != "decoder")
        self.process = subprocess.Popen(
            # -P, so that a file in the current folder cannot pose as a module.
            [
                sys.executable,
                "-P",
                "-m",
                "tandem",
                tier,
                model,
                *flags,
                *spool,
                "--exit-with-stdin",
            ],
            env=self._environment(),
            stdin=subprocess.PIPE,
            stdout=2,  # Not sys.stderr, which in a notebook is no file.
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the rest.
        )

    def how_it_ended(self) -> str | None:
        if (status := self.process.poll()) is None:
            if self.is_starting and self._listens():
                self.is_starting, self.has_ever_listened, self.failed_starts = False, True, 0
            return None
        self.failed_starts += self.is_starting
        return f"signal {-status}" if status < 0 else f"status {status}"

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def reap(self) -> None:
        self.ask_to_stop()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _environment(self) -> Mapping[str, str]:
        """Keys go to the child that needs them, and not among its arguments, which `ps` shows."""
        others = {name: value for name, value in os.environ.items() if name != api_keys.VARIABLE}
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

    def check(self) -> None:
        """Raises if it has given up, and otherwise passes a moment."""
        if self._failure:
            raise self._failure
        time.sleep(_POLL_S)

    def pass_on(self, signal: int) -> None:
        for child in self._started:
            if not child.is_starting:  # Before that, it may have no handler.
                child.process.send_signal(signal)

    def stop_restarting(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        try:
            while not self._stopped.wait(_POLL_S):
                for child in self._children:
                    if how := child.how_it_ended():
                        self._restart(child, how)
        except Exception as error:
            self._failure = error
            self._stop_all()

    def _restart(self, child: Child, how: str) -> None:
        if not child.has_ever_listened or child.failed_starts >= _FAILED_STARTS_IN_A_ROW:
            raise StartupError(
                f"The {child.name} stopped with {how} before it could serve. Its reason is above. "
                "The other tiers are stopped too."
            )
        log.warning("The %s stopped with %s. Starting it again", child.name, how)
        child.reap()
        if not self._stopped.wait(child.failed_starts * _PAUSE_AFTER_A_FAILED_START_S):
            child.start(self._scratch)

    def _stop_all(self) -> None:
        try:
            # The gateway first, or it would report the others lost.
            for children in (self._started[:1], self._started[1:]):
                for child in children:
                    child.ask_to_stop()
                give_up_at = time.monotonic() + _STOP_GRACE_S
                with suppress(subprocess.TimeoutExpired):
                    for child in children:
                        child.process.wait(max(0, give_up_at - time.monotonic()))
        finally:
            for child in self._started:
                child.reap()
