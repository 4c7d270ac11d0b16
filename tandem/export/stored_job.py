"""Finds the files and the settings of a job, or of several shards of one job."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path
from typing import Any

from tandem.batch.errors import BatchError, printable
from tandem.batch.store.settings import SavedSettings

_SIDE_SUFFIXES = (".errors.jsonl", ".replaced.jsonl")
# With other values of these, one column would have two meanings.
_SHARED_SETTINGS = (
    *("prompt", "prompt_template", "ask", "caption_column", "response_format"),
    *("column", "window", "overlap", "alert", "alert_threshold"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StoredJob:
    results_file: Path
    saved: SavedSettings | None  # None if the results were copied without their settings.

    @property
    def errors_file(self) -> Path:
        return self.results_file.with_suffix(".errors.jsonl")

    @property
    def order_file(self) -> Path:
        return self.results_file.with_suffix(".order.tsv")

    @property
    def settings(self) -> dict[str, Any]:
        return self.saved.settings if self.saved else {}

    @property
    def answer_columns(self) -> list[str]:
        """The columns that can hold the model's text. With --ask, the caption may be absent."""
        return [self.settings.get("caption_column", "caption"), *self.settings.get("ask", ())]


def find_jobs(paths: Sequence[Path]) -> list[StoredJob]:
    """Raises unless the paths are one job's results, or those of different shards of one job."""
    files = {realpath(path): path for path in paths}
    jobs = []
    for path in files.values():
        if (results := _results_file_of(path)) == path:
            if path.suffix != ".jsonl" or not path.is_file():
                problem = "is not a .jsonl file" if path.exists() else "does not exist"
                raise BatchError(f"{path} {problem}. Give the --output of a job.")
            jobs.append(StoredJob(path, SavedSettings.read(path.with_suffix(".job.json"))))
        elif realpath(results) not in files:  # A pattern such as F.*.jsonl matches both.
            raise BatchError(f"{path} is not a job's results. Give {results}.")
    if len(jobs) > 1:
        _check_shards(jobs)
    elif jobs[0].saved is None:
        log.warning(
            "%s is missing, so JSON captions stay text",
            printable(str(jobs[0].results_file.with_suffix(".job.json"))),
        )
    return jobs


def belongs_to_a_job(path: Path) -> bool:
    suffixes = (".jsonl", ".job.json", ".order.tsv", *_SIDE_SUFFIXES)
    stems = [path.name.removesuffix(each) for each in suffixes if path.name.endswith(each)]
    return any(path.with_name(f"{stem}.job.json").exists() for stem in stems)


def _results_file_of(path: Path) -> Path:
    for suffix in _SIDE_SUFFIXES:
        if path.name.endswith(suffix) and not path.with_suffix(".job.json").exists():
            return path.with_name(path.name.removesuffix(suffix) + ".jsonl")
    return path


def _check_shards(jobs: Sequence[StoredJob]) -> None:
    first, seen = jobs[0], set()
    count = first.settings.get("shard", "").partition("/")[2]
    for job in jobs:
        shard = job.settings.get("shard", "")
        differing = [n for n in _SHARED_SETTINGS if job.settings.get(n) != first.settings.get(n)]
        if not shard:
            problem = "is not a shard"
        elif shard in seen or not shard.endswith(f"/{count}"):
            problem = f"is shard {shard}, whose rows another of these files can have too"
        elif differing:
            problem = f"has another --{differing[0].replace('_', '-')} than {first.results_file}"
        else:
            seen.add(shard)
            continue
        raise BatchError(
            f"{job.results_file} {problem}. Only the shards of one job can be exported together."
        )
    if missing := [str(index) for index in range(int(count)) if f"{index}/{count}" not in seen]:
        log.warning("Of %s shards, these were not given: %s", count, ", ".join(missing))
