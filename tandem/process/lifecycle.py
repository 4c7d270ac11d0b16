"""Runs a tier as a process: logging, tracing, signals and graceful shutdown."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from tandem.process import watchdog
from tandem_core.runtime.health import Health

if TYPE_CHECKING:
    from tandem.process.status_server import StatusServer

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


def _tracing(tier: str) -> AbstractContextManager[None]:
    """Exports traces if an endpoint is set. Otherwise OpenTelemetry's SDK is not imported."""
    from tandem_core.telemetry import tracing

    tracing.keep_headers_out_of_logs()
    if (
        not any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
        or os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
        or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    ):
        return nullcontext()
    from tandem_core.telemetry.trace_export import exporting

    return exporting(tier)


class TierProcess:
    """SIGTERM drains the tier. SIGINT, a second SIGTERM or a closed stdin stops it at once."""

    def __init__(
        self,
        tier: str,
        *,
        log_level: str,
        exit_with_stdin: bool,
        watchdog_timeout: float,
        drain_timeout: float,
    ) -> None:
        self._tier = tier
        self._watchdog_timeout_s = watchdog_timeout
        self._drain_timeout_s = drain_timeout
        self._is_orphaned = False
        gc.disable()  # Until the tier serves. Imports create many objects and little garbage.
        set_up_logging(tier, log_level)
        self._reporter = watchdog.StackReporter(tier)
        if exit_with_stdin:
            threading.Thread(target=self._stop_when_stdin_closes, daemon=True).start()

    def run(
        self, service: AbstractAsyncContextManager[Health], status: "StatusServer | None" = None
    ) -> None:
        import uvloop  # Slow to import, and most commands use this module only for logging.

        # asyncio's SIGINT handler acts at the next await, which is minutes away if a model loads.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        with _tracing(self._tier):
            uvloop.run(self._serve(service, status))

    async def _serve(
        self, service: AbstractAsyncContextManager[Health], status: "StatusServer | None"
    ) -> None:
        async with service as health:
            # Without freeze(), each full collection pauses all threads to scan torch's objects.
            gc.collect()
            gc.freeze()
            gc.enable()
            # The handlers are added late, so that a signal ends a loading tier at once.
            signals: asyncio.Queue[int] = asyncio.Queue()
            for stop in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(stop, signals.put_nowait, stop)
            if status:
                status.health = health
            with watchdog.watching(health, self._reporter, self._watchdog_timeout_s):
                if await signals.get() == signal.SIGTERM and not self._is_orphaned:
                    await self._drain(health, signals)
                await health.evict()

    async def _drain(self, health: Health, signals: asyncio.Queue[int]) -> None:
        if health.open_calls:
            log.info(
                "Stopping: %d calls have up to %g s to end",
                health.open_calls,
                self._drain_timeout_s,
            )
        tasks = asyncio.create_task(health.drain()), asyncio.create_task(signals.get())
        await asyncio.wait(
            tasks, timeout=self._drain_timeout_s, return_when=asyncio.FIRST_COMPLETED
        )
        for task in tasks:
            task.cancel()

    def _stop_when_stdin_closes(self) -> None:
        """The system closes this pipe whenever the supervisor ends, even by kill -9."""
        while os.read(sys.stdin.fileno(), 1024):
            pass
        self._is_orphaned = True
        os.kill(os.getpid(), signal.SIGTERM)
