import subprocess
import sys

import pytest

from tests import ROOT
from tests.support.patience import OUTLASTS_A_STALL_S


@pytest.mark.slow
def test_a_short_soak_loses_no_answer_and_leaves_nothing_held(tiny):
    command = [sys.executable, "-m", "benchmarks.faults.soak", f"--model={tiny}", "--ignore-levels"]
    command += [
        "--requests=400",
        "--cases=20",
        "--fault-every=2",
        f"--replica-timeout={OUTLASTS_A_STALL_S}",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "400 requests from 64 clients" in result.stdout
