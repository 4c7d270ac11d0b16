"""What the entry point does for every command."""

import signal
import subprocess
import sys

import pytest

from tests.support.patience import PATIENCE_S

SIGNAL_AT_EXIT = """
import atexit, signal, sys
from tandem.__main__ import main
from tandem.process import lifecycle

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.{on_hangup})
lifecycle.interrupt_on_termination()
atexit.register(signal.raise_signal, {stop})
main()
"""


def exit_with(stop, on_hangup="SIG_DFL"):
    code = SIGNAL_AT_EXIT.format(stop=stop.value, on_hangup=on_hangup)
    command = [sys.executable, "-c", code, "--version"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    return result.returncode, result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_python_exits_prints_nothing(stop):
    assert exit_with(stop) == (-stop, "")


def test_under_nohup_a_hangup_is_ignored_to_the_end():
    assert exit_with(signal.SIGHUP, on_hangup="SIG_IGN") == (0, "")
