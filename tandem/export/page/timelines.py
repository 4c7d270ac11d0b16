"""The page's data for a job with windows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from tandem.batch.inputs.cells import Named
from tandem.batch.questions.intervals import AlertTracker, Interval
from tandem.export.entries import CAPTIONED, FAILED, STILL, Entry
from tandem.export.lines import CurrentLines, seconds
from tandem.export.page.document import Chunks
from tandem.export.page.items import cells_of, item_of
from tandem.export.page.links import Links
from tandem.export.page.summaries import Summaries
from tandem.export.page.thumbnails import Sample, Wanted

_NUMBERED = re.compile(r"(.*) \((\d{1,9})\)", re.DOTALL)
_MAX_GAP_S = 0.002  # Stored times are rounded.


class Timelines:
    def __init__(
        self,
        items: Chunks,
        sources: Chunks,
        links: Links,
        summaries: Summaries,
        lines: CurrentLines,
        limit: int,
    ) -> None:
        self._items, self._sources, self._links, self._summaries = items, sources, links, summaries
        self._lines, self._limit = lines, limit
        self._alert_starts, self._others = Sample(limit), Sample(limit)
        self._replaced: set[str] = set()

    def write(self, entries: Iterable[Entry]) -> tuple[list[Wanted], int]:
        """Returns the thumbnails to make, and how many there could be."""
        for _, series in groupby(entries, key=lambda entry: entry.series):
            self._add_source(series)
        starts = self._alert_starts.take(max(self._limit // 3, self._limit - self._others.count))
        wanted = starts + self._others.take(self._limit - len(starts))
        return wanted, self._alert_starts.count + self._others.count

    def _add_source(self, series: Iterator[Entry]) -> None:
        first = next(series)
        files = self._files(first)
        source = {"name": first.name, "first": self._items.count, "cells": cells_of(first)}
        tracker = AlertTracker(self._lines.threshold)
        intervals: list[Interval] = []
        states: Counter[str] = Counter()
        start_s = end_s = origin = answered = None
        last: dict[str, Any] = {}
        for entry in chain([first], series):
            states[entry.state] += 1
            begun = []
            if entry.start_s is not None and entry.end_s is not None:
                start_s = entry.start_s if start_s is None else start_s
                end_s = max(end_s or 0, entry.end_s)
                origin = _origin(entry) if origin is None else origin
                begun = [each for each in tracker.add("", _judged(entry)) if not each.reason]
                intervals += begun
            item = item_of(entry) | {"source": self._sources.count, "clip": self._clip(entry)}
            if _continues(last, item):
                last["end"], last["count"] = entry.end_s, last.get("count", 1) + 1
                continue
            if wanted := self._thumbnail(entry, files):
                (self._alert_starts if begun else self._others).add(wanted)
            if entry.state == CAPTIONED:
                answered = self._items.count
            last = self._items.add(item | {"answered": answered if entry.state == STILL else None})
        self._sources.add(
            source
            | {"last": self._items.count - 1, "start": start_s, "end": end_s, "origin": origin}
            | {"files": [described for described, _ in files], "states": list(states.items())}
            | {"summary": self._summaries.of(first, start_s or 0, end_s or 0)}
            | {"intervals": list(map(_interval, intervals))}
        )

    def _files(self, entry: Entry) -> list[tuple[dict[str, Any], Path | None]]:
        if not entry.is_watched or entry.line.columns.get("start_time"):
            return [self._links.describe(file) for file in entry.files]
        path, number = entry.files[0].path, 1
        # A file's own name may end in a number too, but then its path was never a source.
        if (match := _NUMBERED.fullmatch(path)) and match[1] in self._replaced:
            path, number = match[1], int(match[2])
        if f"{path} (2)" in self._lines.numbered_sources:
            self._replaced.add(path)
        if f"{path} ({number + 1})" in self._lines.numbered_sources:
            return [({"name": entry.name}, None)]  # Other content has taken its place.
        return [self._links.describe(Named(path))]

    def _clip(self, entry: Entry) -> dict[str, Any] | None:
        columns = entry.line.columns
        if not (entry.is_watched and (path := self._links.beside_output(columns.get("clip")))):
            return None
        start_s = seconds(columns.get("clip_start_s")) or 0
        return {"name": path.name, "link": self._links.link(path), "start": start_s}

    def _thumbnail(
        self, entry: Entry, files: list[tuple[dict[str, Any], Path | None]]
    ) -> Wanted | None:
        if not files or entry.state not in (CAPTIONED, STILL, FAILED):
            return None
        name, (described, path) = f"thumbnail-{self._items.count}-0", files[0]
        if entry.is_watched:
            if stored := self._links.beside_output(entry.line.columns.get("thumbnail")):
                return Wanted(name, entry.files[0], stored, 0, is_stored=True)
            if path is None:  # An export never connects to a camera.
                return None
        if entry.state == FAILED:
            return None
        middle_s = ((entry.start_s or 0) + (entry.end_s or 0)) / 2
        return (
            Wanted(name, entry.files[0], path, middle_s) if "isMissing" not in described else None
        )


def _judged(entry: Entry) -> dict[str, Any]:
    """The line without the row's own columns, one of which may be named `skipped` or `alerts`."""
    times = {"start_s": entry.start_s, "end_s": entry.end_s}
    return times | {"alerts": entry.alerts, "skipped": entry.state}


def _continues(last: dict[str, Any], item: dict[str, Any]) -> bool:
    """Skipped windows in a row are shown as one stretch."""
    if item["state"] in (CAPTIONED, FAILED) or item["clip"] or item["start"] is None:
        return False
    is_same = all((item[key] or None) == last.get(key) for key in ("state", "problem", "clip"))
    return is_same and "end" in last and item["start"] <= last["end"] + _MAX_GAP_S


def _origin(entry: Entry) -> float | None:
    """The Unix time at which a live source was at 0 s."""
    if entry.is_watched and entry.start_s is not None:
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            start = datetime.fromisoformat(entry.line.columns["start_time"])
            return start.timestamp() - entry.start_s
    return None


def _interval(interval: Interval) -> dict[str, Any]:
    times = {"start": interval.start_s, "end": interval.end_s}
    return times | {"name": interval.name, "probability": interval.probability}
