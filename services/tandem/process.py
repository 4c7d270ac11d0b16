"""The life of a command's process: logging, signals, and not outliving a supervisor."""

import asyncio
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager

import uvloop


def set_up_logging(name: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in ("", "_core", "_compute", "_gateway", "_encoder", "_decoder"):
        logging.getLogger(f"tandem{package}").setLevel(level.upper())


def interrupt_on_termination() -> None:
    """So that a command unwinds, and stops what it started, as it does at Ctrl-C."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands.
            signal.signal(stop, signal.default_int_handler)


def prepare(tier: str, log_level: str, exit_with_stdin: bool) -> None:
    set_up_logging(tier, log_level)
    if exit_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()


def run_until_stopped(service: AbstractAsyncContextManager[None]) -> None:
    async def run() -> None:
        async with service:
            # Only now: while a model loads, a signal should end the process at once.
            stopped = asyncio.Event()
            for stop in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
            await stopped.wait()

    uvloop.run(run())


def _stop_when_stdin_closes() -> None:
    """The system closes the pipe however the supervisor ends, kill -9 included."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
