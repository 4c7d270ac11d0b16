"""Collects the jobs' results, and updates report.md, report.json and report.log as they come."""

import json
import re
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import plan

Json = dict[str, Any]
MISSED = "MISSED"

_LAST_LINES = 25
_CHECKPOINTS = "All weights are random."
_DRY_RUN_NOTE = (
    "**This is a rehearsal.** It ran on a CPU at small sizes. Triton's interpreter or torch's ops "
    "stood in for the kernels, and plain calls for CUDA graphs. It records no speed, and says "
    "nothing about a GPU."
)


class Report:
    def __init__(self, folder: Path, jobs: Sequence[plan.Job], *, is_dry_run: bool) -> None:
        self.facts: Json = {}
        self._folder, self._is_dry_run = folder, is_dry_run
        self._jobs = {
            job.name: {"stage": job.stage, "outcome": "not run", "checks": [], "rows": []}
            for job in jobs
        }
        self._last_lines: defaultdict[str, deque[str]] = defaultdict(
            lambda: deque(maxlen=_LAST_LINES)
        )
        self._started_at = time.monotonic()
        (folder / "report.log").write_text("")
        self._save()

    @property
    def has_passed(self) -> bool:
        return all(job["outcome"] in ("passed", "skipped") for job in self._jobs.values())

    @property
    def missed_goals(self) -> list[str]:
        rows = (row for job in self._jobs.values() for row in job["rows"])
        return [row["name"] for row in rows if MISSED in row["cells"].values()]

    def start(self, job: plan.Job) -> None:
        self._change(job, outcome="running")

    def skip(self, job: plan.Job, outcome: str, reason: str) -> None:
        self._change(job, outcome=outcome, reason=reason)

    def end(self, job: plan.Job, seconds: float, fault: str | None) -> None:
        entry = self._jobs[job.name]
        reasons = [_described(check) for check in entry["checks"] if not check["passed"]]
        if fault:
            reasons.append(fault)
            entry["last_lines"] = list(self._last_lines[job.name])
        # The setup records only facts, if no job needs a checkpoint.
        elif not (entry["checks"] or entry["rows"] or job.stage == plan.SETUP.stage):
            reasons.append("It recorded nothing.")
        outcome = "FAILED" if reasons else "passed"
        self._change(job, outcome=outcome, reason=" ".join(reasons[:1]), seconds=round(seconds))

    def add(self, job: plan.Job, results: Sequence[Json]) -> None:
        """Each result is a fact, a check or a row of a table, as `job.Run` writes them."""
        for result in results:
            [(kind, content)] = result.items()
            if kind == "facts":
                self.facts |= content
            else:
                self._jobs[job.name][kind].append(content)
        if results:
            self._save()

    def log(self, job: plan.Job, lines: Sequence[str]) -> None:
        self._last_lines[job.name].extend(lines)
        with (self._folder / "report.log").open("a", encoding="utf-8") as log:
            log.writelines(f"{self._seconds:4} s [{job.name}] {line}\n" for line in lines)

    def markdown(self) -> str:
        return "\n\n".join(self._paragraphs()) + "\n"

    @property
    def _seconds(self) -> int:
        return round(time.monotonic() - self._started_at)

    def _change(self, job: plan.Job, **changes: Any) -> None:
        self._jobs[job.name] |= changes
        print(f"{self._seconds:4} s  {job.name}: {changes['outcome']}", file=sys.stderr, flush=True)
        self._save()

    def _save(self) -> None:
        content = {
            "rehearsal": self._is_dry_run,
            "passed": self.has_passed,
            "missed_goals": self.missed_goals,
            "seconds": self._seconds,
            "facts": self.facts,
            "jobs": self._jobs,
        }
        for name, text in (("json", json.dumps(content, indent=1)), ("md", self.markdown())):
            # Write and then rename, so that a kill never leaves a partial file.
            draft = self._folder / ".draft"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._folder / f"report.{name}")

    def _paragraphs(self) -> Iterator[str]:
        yield "# GPU report"
        if self._is_dry_run:
            yield _DRY_RUN_NOTE
        if self.facts:
            yield "\n".join(f"- {name}: {value}" for name, value in self.facts.items())
        for stage, purpose in {plan.SETUP.stage: _CHECKPOINTS, **plan.STAGES}.items():
            jobs = {name: job for name, job in self._jobs.items() if job["stage"] == stage}
            if any(job["checks"] or job["rows"] for job in jobs.values()):
                yield f"## {stage.capitalize().replace('_', ' ')}\n\n{purpose}"
                yield from _findings(jobs)
        for name, job in self._jobs.items():
            if job.get("last_lines"):
                yield f"## The last lines of {name}"
                yield "\n".join(f"    {line}" for line in job["last_lines"])
        # The summary is last, because the end of a long output stays on the screen.
        yield "## Summary"
        yield _table(
            [
                {"Job": name, "Outcome": job["outcome"], "Seconds": job.get("seconds", "")}
                | {"Reason": job.get("reason", "")}
                for name, job in self._jobs.items()
            ]
        )
        passed = sum(job["outcome"] == "passed" for job in self._jobs.values())
        yield f"{passed} of {len(self._jobs)} jobs passed, in {self._seconds} s."
        if self.missed_goals:
            yield f"These speeds miss their goals: {'; '.join(self.missed_goals)}."


def _findings(jobs: dict[str, Json]) -> Iterator[str]:
    # Rows with the same name are merged, so that two jobs can fill different columns.
    tables: defaultdict[str, defaultdict[str, Json]] = defaultdict(lambda: defaultdict(dict))
    for job in jobs.values():
        for row in job["rows"]:
            tables[row["table"]][row["name"]] |= row["cells"]
    for title, rows in tables.items():
        yield _table([{title: name} | cells for name, cells in rows.items()])
    checks = [
        {"Job": name, "Check": check["name"], "Result": "ok" if check["passed"] else "FAILED"}
        | {"Detail": check["detail"]}
        for name, job in jobs.items()
        for check in job["checks"]
    ]
    if checks:
        yield _table(checks)


def _described(check: Json) -> str:
    return f"{check['name']}: {check['detail']}" if check["detail"] else check["name"]


def _table(rows: Sequence[Json]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    head, *body = (f"| {' | '.join(map(_cell, line))} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    # A kernel's name or an error can hold what Markdown would take for markup.
    return re.sub(r"([\\|<*])", r"\\\1", " ".join(str(value).split()))
