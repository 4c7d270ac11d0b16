"""Turns the lines of one source into cues, for SRT and WebVTT."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from tandem.batch.errors import BatchError
from tandem.batch.files.url import unsigned
from tandem.batch.questions.alerts import is_raised
from tandem.export.entries import CAPTIONED, STILL, Entry, read_entries, without_secrets
from tandem.export.lines import CurrentLines

_LISTED_SOURCES = 20
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Cue:
    start_ms: int
    end_ms: int
    text: str  # It has no blank line, because that ends a cue.

    def times(self, decimal_mark: str) -> str:
        return " --> ".join(
            f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}"
            f"{decimal_mark}{ms % 1000:03}"
            for ms in (self.start_ms, self.end_ms)
        )


def cues_of(lines: CurrentLines, source: str | None) -> list[Cue]:
    identity = _choose(lines, source)
    entries = (entry for entry in read_entries(lines) if entry.identity == identity)
    cues: list[Cue] = []
    # Several rows may name one file, each with its own times or prompt.
    for _, series in groupby(entries, key=lambda entry: entry.series):
        cues += _cues(series, lines)
    if not cues:
        raise BatchError(
            "No line has both a caption and times. Subtitles need a job with --window, or rows "
            "with start_s and end_s."
        )
    log.info("Subtitles: %d", len(cues))
    return sorted(cues, key=lambda cue: cue.start_ms)


def _choose(lines: CurrentLines, wanted: str | None) -> str:
    """A source is chosen by its whole name, or else by the end of its path."""
    listed: dict[str, str] = {}
    matches: dict[str, str] = {}
    for entry in read_entries(lines):
        identity, name = entry.identity, entry.name
        if wanted is not None and identity == unsigned(wanted):
            return identity
        if len(listed) <= _LISTED_SOURCES:
            listed[identity] = name
        is_match = wanted is None or f"/{name}".endswith(f"/{wanted}")
        if is_match and len(matches) <= _LISTED_SOURCES:
            matches[identity] = name
    if len(matches) == 1 or not listed:
        return next(iter(matches), "")
    found = matches or listed
    names = ", ".join(map(repr, islice(found.values(), _LISTED_SOURCES)))
    problem = "A subtitle file is for one source"
    if wanted is not None:
        problem = f"{'Several sources match' if matches else 'No source is'} "
        problem += repr(without_secrets(wanted))
    more = " and more" if len(found) > _LISTED_SOURCES else ""
    raise BatchError(f"{problem}. Give --source with one of {names}{more}.")


def _cues(series: Iterable[Entry], lines: CurrentLines) -> Iterator[Cue]:
    cue: Cue | None = None
    text = ""
    for entry in series:
        if entry.state not in (CAPTIONED, STILL):
            continue
        if entry.end_s is None:
            log.warning("Line %d is left out, because it has no end_s", entry.line.number)
            continue
        start_ms, end_ms = round(1000 * (entry.start_s or 0)), round(1000 * entry.end_s)
        if entry.state == CAPTIONED:
            text = _text(entry, lines)
        elif cue and cue.end_ms >= start_ms:
            cue.end_ms = max(cue.end_ms, end_ms)
            continue
        if cue:
            # Players would show overlapping windows on top of each other.
            cue.end_ms = min(cue.end_ms, start_ms)
            yield cue
        cue = Cue(start_ms, end_ms, text) if text and end_ms > start_ms else None
    if cue:
        yield cue


def _text(entry: Entry, lines: CurrentLines) -> str:
    caption = lines.answer_columns[0]
    parts = [
        text if name == caption or len(entry.answers) == 1 else f"{name}: {text.strip()}"
        for name, text in entry.answers.items()
    ]
    if raised := [n for n, value in entry.alerts.items() if is_raised(value, lines.threshold)]:
        parts.append(f"Alert: {', '.join(raised)}")
    rows = _SURROGATE.sub("\ufffd", "\n".join(parts)).splitlines()
    return "\n".join(filter(None, (_CONTROL.sub(" ", row).strip() for row in rows)))
