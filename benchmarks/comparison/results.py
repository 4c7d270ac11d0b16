"""Collects the measurements, and summarises them as text and as JSON."""

import json
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from math import isclose
from operator import attrgetter
from pathlib import Path
from typing import Any

from benchmarks.floors import Rates

# Servers differ a little in the whitespace of a chat template, and in how they tokenize a reply.
PROMPT_SLACK_SHARE, PROMPT_SLACK_TOKENS = 0.03, 2
FLOORS = {
    "the floor by libraries": attrgetter("floor_s"),
    "the floor by its 16-bit kernel": attrgetter("own_kernel_floor_s"),
}


@dataclass(frozen=True)
class Entry:
    row: str
    round: int
    racer: str  # The backend's name. This is its key in the JSON file.
    seconds: float
    floor_s: float
    own_kernel_floor_s: float
    prompt_tokens: int
    note: str
    text: str
    rates: Rates


class Results:
    def __init__(self, machine: str, versions: dict[str, str], ours: list[str]) -> None:
        self._machine, self._versions, self._ours = machine, versions, ours
        self._rows: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        self.skipped: dict[str, dict[str, str]] = defaultdict(dict)

    def add(self, entry: Entry) -> None:
        note = f"; {entry.note}" if entry.note else ""
        print(
            f"  {entry.row:38}{entry.racer:14}{entry.seconds:8.3f} s, "
            f"floors {entry.floor_s:.3f} and {entry.own_kernel_floor_s:.3f}; "
            f"{entry.prompt_tokens} prompt tokens{note}",
            flush=True,
        )
        for other in (each for entries in self._rows[entry.row].values() for each in entries):
            if other.round == entry.round and not isclose(
                entry.prompt_tokens,
                other.prompt_tokens,
                rel_tol=PROMPT_SLACK_SHARE,
                abs_tol=PROMPT_SLACK_TOKENS,
            ):
                sys.exit(f"{entry.racer} and {other.racer} made prompts of unequal size.")
        self._rows[entry.row][entry.racer].append(entry)

    def show(self) -> None:
        print(f"\n{self._machine}")
        for name, version in self._versions.items():
            print(f"{name}: {version}")
        print("Medians, with the range of the rounds' own ratios")
        for row in self._rows:
            summary = self._summary(row)
            print(f"\n{row}, {summary['rounds']} round(s)")
            for name, seconds in summary["median_s"].items():
                print(f"  {name:14}{seconds:8.3f} s")
            for name, reason in summary["absent"].items():
                print(f"  {name:14}left out: {reason}")
            for name, ratios in summary["times_as_fast_as_best_peer"].items():
                print(f"  {name} is {_spread(ratios)} as fast as {summary['best_peer']}")
            for floor, facts in summary["floors"].items():
                for name, ratios in facts["times_as_long"].items():
                    print(f"  {name} takes {_spread(ratios)} {floor}, {facts['median_s']:.3f} s")

    def save(self, file: Path) -> None:
        report = {
            "machine": self._machine,
            "versions": self._versions,
            "rows": {row: self._summary(row) for row in self._rows},
            "measurements": [
                asdict(entry)
                for backends in self._rows.values()
                for entries in backends.values()
                for entry in entries
            ],
        }
        file.write_text(json.dumps(report, indent=1))

    def _summary(self, row: str) -> dict[str, Any]:
        backends = self._rows[row]
        medians = {n: statistics.median(e.seconds for e in backends[n]) for n in backends}
        best = min((n for n in medians if n not in self._ours), key=medians.get, default=None)
        ours = {name: backends[name] for name in self._ours if name in backends}
        longest = max(backends.values(), key=len)
        return {
            "rounds": len(longest),
            "median_s": dict(sorted(medians.items(), key=lambda p: p[1])),
            "absent": self.skipped[row],
            "best_peer": best,
            # The lengths differ while a round is running.
            "times_as_fast_as_best_peer": {
                name: [b.seconds / a.seconds for a, b in zip(own, backends[best], strict=False)]
                for name, own in ours.items()
                if best
            },
            "floors": {
                title: {
                    "median_s": statistics.median(map(floor_s, ours.get(self._ours[0], longest))),
                    "times_as_long": {n: [e.seconds / floor_s(e) for e in ours[n]] for n in ours},
                }
                for title, floor_s in FLOORS.items()
            },
        }


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
