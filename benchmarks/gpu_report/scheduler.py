"""Runs each job as a process with a deadline, and forwards its output to the report."""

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
_STACK_DUMP_TIMEOUT_S = 10
# Only a hang reaches this, however busy the CPU is.
_DRY_RUN_DEADLINE_S = 900
_USABLE_SHARE_OF_GPU = 0.92
_THREADS_PER_PARALLEL_JOB = 4


class Scheduler:
    def __init__(self, report: Report, options: plan.Options) -> None:
        self.gpu_gigabytes: float | None = None  # It stays None in a dry run.
        self._report, self._options = report, options

    def run(self, jobs: Sequence[plan.Job], until: float) -> None:
        """Starts jobs in order while resources allow. All end by the monotonic time `until`."""
        waiting = [job for job in jobs if not self._skip(job)]
        running: list[Process] = []
        try:
            while running or (waiting and time.monotonic() < until):
                # Keep the order, or small jobs would starve the large ones, which matter more.
                while waiting and time.monotonic() < until and self._has_room(waiting[0], running):
                    running.append(self._start(waiting.pop(0), until))
                time.sleep(_POLL_S)
                running = [process for process in running if process.poll()]
        finally:
            for process in running:
                process.stop("It was interrupted.")
        for job in waiting:
            self._report.skip(job, "not run", _OUT_OF_TIME)

    def _skip(self, job: plan.Job) -> bool:
        least = plan.MIN_GPU_GIGABYTES.get(job.model, 0)
        if self.gpu_gigabytes is None or self.gpu_gigabytes >= least:
            return False
        self._report.skip(job, "skipped", f"It needs a GPU with {least} GB.")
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
        own_s = _DRY_RUN_DEADLINE_S if self._options.is_dry_run else job.deadline_s
        files = Path(self._options.scratch) / job.name.replace(":", "-")
        left_s = until - time.monotonic()
        job = replace(job, deadline_s=min(own_s, left_s))
        arguments_json = json.dumps([asdict(job), asdict(self._options), str(files)])
        command = [*self._command(job), arguments_json]
        timeout_reason = (
            _OUT_OF_TIME if left_s < own_s else f"It passed its deadline of {own_s:.0f} s."
        )
        return Process(job, command, self._environment(job), files, timeout_reason, self._report)

    def _command(self, job: plan.Job) -> list[str]:
        return [sys.executable, "-m", "benchmarks.gpu_report.job"]

    def _environment(self, job: plan.Job) -> dict[str, str]:
        # Drop the user's own server settings, which would change what is measured.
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
            "TRITON_INTERPRET": str(int(self._options.is_dry_run)),
        }
        if self._options.is_dry_run:
            return kept | own | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        if job.stage != "tests":  # Some of those tests use a second GPU.
            own["CUDA_VISIBLE_DEVICES"] = kept.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        if not job.is_timed:
            own["OMP_NUM_THREADS"] = str(_THREADS_PER_PARALLEL_JOB)
        return kept | own


class Process:
    """A job that has started. It writes its output and its results to files in `files`."""

    def __init__(
        self,
        job: plan.Job,
        command: Sequence[str],
        environment: dict[str, str],
        files: Path,
        timeout_reason: str,
        report: Report,
    ) -> None:
        self.job, self._report, self._timeout_reason = job, report, timeout_reason
        files.mkdir()
        # Use files, because a full pipe would block the job.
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
        """Forwards new output and enforces the deadline. Returns whether the job still runs."""
        status = self._process.poll()
        if status is not None:
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            self.stop(f"Its process ended with {cause}." if status else None)
            return False
        # Record the children now: after the job crashes, they cannot be found through it.
        with suppress(psutil.Error):
            self._descendants.update(self._process.children(recursive=True))
        if time.monotonic() - self._started_at > self.job.deadline_s:
            # With PYTHONFAULTHANDLER, each process prints its threads' stacks and exits.
            self._signal_all(signal.SIGABRT)
            with suppress(psutil.TimeoutExpired):
                self._process.wait(_STACK_DUMP_TIMEOUT_S)
            self.stop(self._timeout_reason)
            return False
        self._forward_output()
        return True

    def stop(self, fault: str | None) -> None:
        self._signal_all(signal.SIGKILL)
        self._forward_output(is_last=True)
        self._report.end(self.job, time.monotonic() - self._started_at, fault)

    def _signal_all(self, number: int) -> None:
        for process in (*self._descendants, self._process):
            with suppress(psutil.Error):  # psutil guards against a reused process id.
                process.send_signal(number)

    def _forward_output(self, *, is_last: bool = False) -> None:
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
