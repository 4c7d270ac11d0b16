"""The page's data for a job without windows."""

from collections.abc import Iterable
from typing import Any

from tandem.export.entries import Entry
from tandem.export.lines import seconds
from tandem.export.page.document import Chunks
from tandem.export.page.items import cells_of, item_of
from tandem.export.page.links import Links
from tandem.export.page.thumbnails import Wanted


def write_gallery(
    entries: Iterable[Entry], items: Chunks, links: Links, limit: int
) -> tuple[list[Wanted], int]:
    """Returns the thumbnails to make, and how many there could be.

    The first rows get them, so that the first pages are complete.
    """
    wanted: list[Wanted] = []
    possible = 0
    for entry in entries:
        files = []
        for number, file in enumerate(entry.files):
            described, path = links.describe(file)
            files.append(described)
            if "isMissing" not in described:
                possible += 1
                if len(wanted) < limit:
                    name = f"thumbnail-{items.count}-{number}"
                    wanted.append(Wanted(name, file, path, _middle(entry, number)))
        items.add(item_of(entry) | {"files": files, "cells": cells_of(entry)})
    return wanted, possible


def _middle(entry: Entry, number: int) -> float:
    """The time of a frame that the model saw."""
    report: Any = entry.line.columns
    if len(entry.files) > 1:
        each = report.get("media_media", report.get("media"))
        report = each[number] if isinstance(each, list) and number < len(each) else None
    times = report.get("timestamps_s") if isinstance(report, dict) else None
    return (seconds(times[len(times) // 2]) if times else entry.start_s) or 0
