"""Runs tests/gpu."""

import os
import signal
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

from benchmarks.gpu_report.job import Run

_MAX_WORKERS = 6  # Each has a CUDA context. Nearly all their time goes to compiling kernels.
_MAX_LISTED = 20
_TIME_TO_REPORT_S = 15


def main(run: Run) -> None:
    results = run.files / "results.xml"
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "tests/gpu"]
    command += [
        "--confcutdir=tests/gpu",
        f"--basetemp={run.files / 'tmp'}",
        f"--junitxml={results}",
    ]
    if run.is_dry_run:
        # Import all and run one. tests/compute/triton runs the others in the interpreter.
        command += ["-k", "test_a_table_gives_back_its_rows"]
    else:
        command += ["--require-gpu", f"--numprocesses={min(os.cpu_count(), _MAX_WORKERS)}"]
    with subprocess.Popen(command) as pytest:
        try:
            pytest.wait(run.job.deadline_s - _TIME_TO_REPORT_S)
        except subprocess.TimeoutExpired:
            run.check("The tests end in time", False)
            pytest.send_signal(signal.SIGINT)  # It then reports the tests that it has run.

    counts: Counter[str] = Counter()
    for case in ElementTree.parse(results).iter("testcase"):
        faults = [*case.findall("failure"), *case.findall("error")]
        if faults:
            counts["failed"] += 1
            if counts["failed"] <= _MAX_LISTED:
                run.check(case.get("name"), False, faults[0].get("message", "")[:300])
        else:
            counts["skipped" if case.findall("skipped") else "passed"] += 1
    detail = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    run.check("The tests pass", pytest.returncode == 0 and counts["passed"], detail)
