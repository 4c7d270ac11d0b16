"""Runs each job as a process with a deadline, and passes on what it writes as it writes it."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.report import Report

ROOT = Path(__file__).parents[2]
_SOURCES = (".", "services", "gateway", "encoder_svc", "decoder_svc")
_OUT_OF_TIME = "The report's time ran out. Raise --minutes, or run fewer stages with --only."
_POLL_S = 0.25
_TIME_TO_PRINT_STACKS_S = 10  # At most. It usually takes a moment.
# Only a hang reaches this, however busy the CPU is.
_REHEARSAL_DEADLINE_S = 900
_USABLE_SHARE_OF_GPU = 0.92
_THREADS_OF_A_JOB_BESIDE_OTHERS = 4


class Scheduler:
    def __init__(self, report: Report, options: plan.Options) -> None:
        self.gpu_gigabytes: float | None = None  # It stays None in a rehearsal.
        self._report, self._options = report, options

    def run(self, jobs: Sequence[plan.Job], until: float) -> None:
        """Starts the jobs in order as room allows. All have ended by the monotonic time `until`."""
        waiting = [job for job in jobs if not self._skip(job)]
        running: list[Process] = []
        try:
            while running or (waiting and time.monotonic() < until):
                # Strictly in order, or small jobs would keep the large and more telling ones out.
                while waiting and time.monotonic() < until and self._has_room(waiting[0], running):
                    running.append(self._start(waiting.pop(0), until))
                time.sleep(_POLL_S)
                running = [process for process in running if process.poll()]
        finally:
            for process in running:
                process.stop("It was interrupted.")
        for job in waiting:
            self._report.leave_out(job, "not run", _OUT_OF_TIME)

    def _skip(self, job: plan.Job) -> bool:
        least = plan.LEAST_GPU_GIGABYTES.get(job.model, 0)
        if self.gpu_gigabytes is None or self.gpu_gigabytes >= least:
            return False
        self._report.leave_out(job, "skipped", f"It needs a GPU with {least} GB.")
        return True

    def _has_room(self, job: plan.Job, running: Sequence["Process"]) -> bool:
        if not running:
            return True
        if len(running) >= os.cpu_count():
            return False
        if self.gpu_gigabytes is None:
            return True
        taken = sum(process.job.gigabytes for process in running)
        has_memory = taken + job.gigabytes <= _USABLE_SHARE_OF_GPU * self.gpu_gigabytes
        return has_memory and not job.is_timed

    def _start(self, job: plan.Job, until: float) -> "Process":
        own_s = _REHEARSAL_DEADLINE_S if self._options.is_rehearsal else job.deadline_s
        files = Path(self._options.scratch) / job.name.replace(":", "-")
        left_s = until - time.monotonic()
        job = replace(job, deadline_s=min(own_s, left_s))
        orders = json.dumps([asdict(job), asdict(self._options), str(files)])
        command = [*self._command(job), orders]
        if_late = _OUT_OF_TIME if left_s < own_s else f"It passed its deadline of {own_s:.0f} s."
        return Process(job, command, self._environment(job), files, if_late, self._report)

    def _command(self, job: plan.Job) -> list[str]:
        return [sys.executable, "-m", "benchmarks.gpu_report.job"]

    def _environment(self, job: plan.Job) -> dict[str, str]:
        # A flag that the user has set for a server of their own would change what is measured.
        kept = {n: v for n, v in os.environ.items() if not n.startswith(("TANDEM_", "OTEL_"))}
        paths = [*(str(ROOT / folder) for folder in _SOURCES), kept.get("PYTHONPATH")]
        # Without cached bytecode, each process would compile torch and transformers again.
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_WAIT_POLICY": "PASSIVE",
            "TRITON_INTERPRET": str(int(self._options.is_rehearsal)),
        }
        if self._options.is_rehearsal:
            return kept | own | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        if job.stage != "tests":  # Some of those tests use a second GPU.
            own["CUDA_VISIBLE_DEVICES"] = kept.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        if not job.is_timed:
            own["OMP_NUM_THREADS"] = str(_THREADS_OF_A_JOB_BESIDE_OTHERS)
        return kept | own


class Process:
    """A job that has started. It writes its output and its results to files in `files`."""

    def __init__(
        self,
        job: plan.Job,
        command: Sequence[str],
        environment: dict[str, str],
        files: Path,
        if_late: str,
        report: Report,
    ) -> None:
        self.job, self._report, self._if_late = job, report, if_late
        files.mkdir()
        # Files and not pipes, so that no process ever waits for this one to read.
        self._log, self._results = _Lines(files / "log"), _Lines(files / "results")
        self._started_at = time.monotonic()
        self._descendants: set[psutil.Process] = set()
        with (files / "log").open("a") as log:
            self._process = psutil.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        report.start(job)

    def poll(self) -> bool:
        """Whether it still runs."""
        status = self._process.poll()
        if status is not None:
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            self.stop(f"Its process ended with {cause}." if status else None)
            return False
        # Noted now, since a job that crashes leaves its tiers with no parent to find them by.
        with suppress(psutil.Error):
            self._descendants.update(self._process.children(recursive=True))
        if time.monotonic() - self._started_at > self.job.deadline_s:
            # At this signal, each Python process prints where all its threads are, and ends.
            self._signal_all(signal.SIGABRT)
            with suppress(psutil.TimeoutExpired):
                self._process.wait(_TIME_TO_PRINT_STACKS_S)
            self.stop(self._if_late)
            return False
        self._pass_on()
        return True

    def stop(self, fault: str | None) -> None:
        self._signal_all(signal.SIGKILL)
        self._pass_on(is_last=True)
        self._report.end(self.job, time.monotonic() - self._started_at, fault)

    def _signal_all(self, number: int) -> None:
        for process in (*self._descendants, self._process):
            with suppress(psutil.Error):  # psutil checks that the id is still this process's.
                process.send_signal(number)

    def _pass_on(self, *, is_last: bool = False) -> None:
        self._report.log(self.job, self._log.new(with_unfinished=is_last))
        self._report.add(self.job, [json.loads(line) for line in self._results.new()])


class _Lines:
    """Follows a file that another process appends to."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._offset = path, 0

    def new(self, *, with_unfinished: bool = False) -> list[str]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        if not with_unfinished:
            data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return [line.decode(errors="replace") for line in data.splitlines()]
