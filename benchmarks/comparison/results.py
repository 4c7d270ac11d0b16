"""Collects the measurements, and summarises them as text and as JSON."""

import json
import operator
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import isclose
from pathlib import Path
from typing import Any

from benchmarks.comparison.workloads import FLOOR_GOALS, SPEEDUP_GOALS
from benchmarks.floors import Rates

# Servers differ a little in the whitespace of a chat template, and in how they tokenize a reply.
PROMPT_SLACK_SHARE, PROMPT_SLACK_TOKENS = 0.03, 2


@dataclass(frozen=True)
class Entry:
    row: str
    round: int
    racer: str  # The backend's name. This is its key in the JSON file.
    seconds: float
    floor_s: float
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
            f"  {entry.row:38}{entry.racer:21}{entry.seconds:8.3f} s, "
            f"floor {entry.floor_s:.3f}; {entry.prompt_tokens} prompt tokens{note}",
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
                print(f"  {name:21}{seconds:8.3f} s")
            for name, reason in summary["absent"].items():
                print(f"  {name:21}left out: {reason}")
            for name, ratios in summary["times_as_fast_as_best_peer"].items():
                goal = _verdict(SPEEDUP_GOALS.get((row, name)), ratios, operator.ge)
                print(f"  {name} is {_spread(ratios)} as fast as {summary['best_peer']}{goal}")
            for name, ratios in summary["times_the_floor"].items():
                goal = _verdict(FLOOR_GOALS.get((row, name)), ratios, operator.le)
                print(
                    f"  {name} takes {_spread(ratios)} the floor, {summary['floor_s']:.3f} s{goal}"
                )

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
            "floor_s": statistics.median(e.floor_s for e in ours.get(self._ours[0], longest)),
            "times_the_floor": {n: [e.seconds / e.floor_s for e in ours[n]] for n in ours},
        }


def _verdict(goal: float | None, ratios: list[float], meets: Callable[[float, float], bool]) -> str:
    if goal is None:
        return ""
    return f". Goal: {goal:g}x" + ("" if meets(statistics.median(ratios), goal) else ", MISSED")


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
