"""Runs a tier as a process: logging, tracing, signals and graceful shutdown."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass

from tandem.process import watchdog
from tandem_core.runtime.health import Health
from tandem_core.telemetry import variables

log = logging.getLogger(__name__)


def set_up_logging(name: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in ("", "_core", "_compute", "_gateway", "_encoder", "_decoder"):
        logging.getLogger(f"tandem{package}").setLevel(level.upper())


def interrupt_on_termination() -> None:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does, so that a command stops what it started."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(stop, signal.default_int_handler)


def restore_default_signals() -> None:
    """For a command that has ended. A handler that raises while Python exits prints a traceback."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(stop)):
            signal.signal(stop, signal.SIG_DFL)


def drain_on_termination() -> threading.Event:
    """For a supervisor. The first SIGTERM sets the event, and a second one acts as Ctrl-C does."""
    terminated = threading.Event()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        terminated.set()

    signal.signal(signal.SIGTERM, handle)
    return terminated


def when_stdin_closes(stop: Callable[[], None]) -> None:
    """The system closes this pipe whenever the supervisor ends, even by kill -9."""

    def wait_and_stop() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        stop()

    threading.Thread(target=wait_and_stop, daemon=True).start()


def _tracing(tier: str) -> AbstractContextManager[None]:
    """Exports traces if an endpoint is set. Otherwise OpenTelemetry's SDK is not imported."""
    from tandem_core.telemetry import tracing

    tracing.keep_headers_out_of_logs()
    if not variables.ask_for_export():
        return nullcontext()
    from tandem_core.telemetry.trace_export import exporting

    return exporting(tier)


@dataclass
class TierProcess:
    """SIGTERM drains the tier. SIGINT, a second SIGTERM or a closed stdin stops it at once."""

    tier: str
    log_level: str
    exit_with_stdin: bool
    watchdog_timeout: float
    drain_timeout: float
    # systemd sends SIGTERM to all of a gateway's processes, and their parent then sends it again.
    ignores_second_sigterm: bool = False

    def __post_init__(self) -> None:
        self._health: Health | None = None  # None until the model has loaded.
        self._is_orphaned = False
        gc.disable()  # Until the tier serves. Imports create many objects and little garbage.
        set_up_logging(self.tier, self.log_level)
        variables.remove_unsupported()
        self._reporter = watchdog.StackReporter(self.tier)
        if self.exit_with_stdin:
            when_stdin_closes(self._stop_as_orphan)

    def serve_status(self, host: str, port: int | None) -> None:
        from tandem.process.status_server import StatusServer

        # torchrun gives all ranks the same flags, but only rank 0 may open the port.
        is_follower = "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
        if port and not is_follower:
            StatusServer(host, port, lambda: self._health)

    def run(self, service: AbstractAsyncContextManager[Health]) -> None:
        import uvloop  # Slow to import, and most commands use this module only for logging.

        # asyncio's SIGINT handler acts at the next await, which is minutes away if a model loads.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        with _tracing(self.tier):
            uvloop.run(self._serve(service))

    async def _serve(self, service: AbstractAsyncContextManager[Health]) -> None:
        async with service as health:
            # Without freeze(), each full collection pauses all threads to scan torch's objects.
            gc.collect()
            gc.freeze()
            gc.enable()
            # The handlers are added late, so that a signal ends a loading tier at once.
            signals: asyncio.Queue[int] = asyncio.Queue()
            for stop in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(stop, signals.put_nowait, stop)
            self._health = health
            with watchdog.watching(health, self._reporter, self.watchdog_timeout):
                if await signals.get() == signal.SIGTERM and not self._is_orphaned:
                    await self._drain(health, signals)
                await health.evict()

    async def _drain(self, health: Health, signals: asyncio.Queue[int]) -> None:
        if health.open_calls:
            log.info(
                "Stopping: %d calls have up to %g s to end", health.open_calls, self.drain_timeout
            )
        tasks = [asyncio.create_task(c) for c in (health.drain(), self._wait_for_stop(signals))]
        await asyncio.wait(tasks, timeout=self.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    async def _wait_for_stop(self, signals: asyncio.Queue[int]) -> None:
        while await signals.get() == signal.SIGTERM:
            if self._is_orphaned or not self.ignores_second_sigterm:
                return

    def _stop_as_orphan(self) -> None:
        self._is_orphaned = True
        os.kill(os.getpid(), signal.SIGTERM)
