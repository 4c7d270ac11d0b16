"""Reads what `tandem summarize` wrote beside a job."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.store.settings import check_version
from tandem.export.entries import Entry, without_secrets
from tandem.export.stored_job import StoredJob


class Summaries:
    def __init__(self, jobs: Sequence[StoredJob]) -> None:
        self._by_source: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._used: set[str] = set()
        self.problems: list[str] = []
        for job in jobs:
            path = job.results_file.with_suffix(".summary.json")
            try:
                stored = json.loads(path.read_bytes())
                check_version(stored["version"], path)
                for source in stored["sources"]:
                    self._by_source[str(source["source"])].append(_summary(source))
            except FileNotFoundError:
                pass
            except (OSError, ValueError, KeyError, TypeError, AttributeError, BatchError):
                self.problems.append(f"{path.name} cannot be read. Run `tandem summarize` again.")

    @property
    def exist(self) -> bool:
        return bool(self._by_source)

    def of(self, entry: Entry, start_s: float, end_s: float) -> dict[str, Any] | None:
        """Several rows may name one file, each with its own times."""
        names = (" + ".join(file.path for file in entry.files), entry.identity, entry.name)
        name = next((name for name in names if name in self._by_source), "")
        self._used.add(name)
        return min(
            self._by_source.get(name, ()),
            key=lambda summary: abs(summary["start"] - start_s) + abs(summary["end"] - end_s),
            default=None,
        )

    def unused(self) -> list[str]:
        return [without_secrets(name) for name in self._by_source if name not in self._used]


def _summary(source: dict[str, Any]) -> dict[str, Any]:
    return _part(source) | {
        "sections": list(map(_part, source.get("sections", ()))),
        "warnings": list(map(str, source.get("warnings", ()))),
    }


def _part(part: dict[str, Any]) -> dict[str, Any]:
    start, end = float(part["start_s"]), float(part["end_s"])
    if not math.isfinite(start + end):
        raise ValueError
    return {"start": start, "end": end, "text": str(part["summary"] or "")}
