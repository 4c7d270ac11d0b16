"""The entry point of a job's process. `Run` gives a stage its inputs and records its results."""

import importlib
import json
import math
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import plan, sizes


class Run:
    def __init__(self, job: plan.Job, options: plan.Options, files: Path) -> None:
        self.job, self.model, self.options, self.files = job, job.model, options, files
        self.is_dry_run = options.is_dry_run
        self.device = "cpu" if self.is_dry_run else "cuda:0"

    @property
    def checkpoint(self) -> Path:
        return self.options.folder_of(self.model)

    @cached_property
    def sizes(self) -> sizes.Sizes:
        return sizes.Sizes(**json.loads(self.options.sizes_file.read_text()))

    def log_text(self) -> str:
        """All that this job and the processes that it started have printed."""
        return (self.files / "log").read_text(errors="replace")

    def facts(self, facts: dict[str, Any]) -> None:
        self._record("facts", facts)

    def check(self, name: str, passed: bool, detail: str = "") -> None:
        self._record("checks", {"name": name, "passed": bool(passed), "detail": detail})

    def row(self, table: str, name: str, cells: dict[str, Any]) -> None:
        self._record("rows", {"table": table, "name": name, "cells": cells})

    def timed_row(self, table: str, name: str, cells: dict[str, Any]) -> None:
        """Records timings. A dry run checks that they are finite, and then discards them."""
        for column, value in cells.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{column} of {name} is {value}.")
        self.row(table, name, dict.fromkeys(cells) if self.is_dry_run else cells)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Records an exception as a failed check, so that the job continues with its next part."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(name, False, f"{type(error).__name__}: {error}"[:500])

    def _record(self, kind: str, content: dict[str, Any]) -> None:
        print(f"{kind}: {content}")
        with (self.files / "results").open("a") as results:
            results.write(json.dumps({kind: content}) + "\n")


def main(arguments_json: str) -> None:
    # A job that passes its deadline is aborted, and a core file of a model would fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job, options, files = json.loads(arguments_json)
    job = plan.Job(**job)
    run = Run(job, plan.Options(**options), Path(files))
    with run.part("The job runs to its end"):
        stage = importlib.import_module(f"benchmarks.gpu_report.stages.{job.program or job.stage}")
        stage.main(run)


if __name__ == "__main__":
    main(sys.argv[1])
