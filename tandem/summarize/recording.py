"""What a job's lines say about one camera or file. All times in a summary come from here."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tandem.batch.questions.intervals import AlertTracker, Interval
from tandem.export.entries import CAPTIONED, STILL, Entry

MISSING = "missing"
_ROUNDING_S = 0.002


@dataclass(slots=True, kw_only=True)
class Span:
    start_s: float
    end_s: float
    start_time: str | None = None  # Only a camera has times of day, in ISO 8601.
    end_time: str | None = None

    def extend_to(self, later: "Span") -> None:
        if later.end_s >= self.end_s:
            self.end_s, self.end_time = later.end_s, later.end_time

    def touches(self, later: "Span") -> bool:
        return later.start_s <= self.end_s + _ROUNDING_S


@dataclass(slots=True, kw_only=True)
class Note(Span):
    """A caption, or a summary of other notes."""

    text: str
    alerts: frozenset[str] = frozenset()  # Those that are raised at some time in it.
    is_quoted: bool = False  # If true, the text is sentences from the captions.


@dataclass(slots=True, kw_only=True)
class Gap(Span):
    reason: str  # `failed`, `missing`, or a line's `skipped`.


@dataclass(slots=True)
class Recording:
    name: str
    span: Span
    notes: list[Note] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    alerts: list[Interval] = field(default_factory=list)
    still_s: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # Of windows, for warnings.


def recording_of(entries: Iterable[Entry], threshold: float) -> Recording | None:
    """`entries` are of one source, in the order of time. Returns None if none is a window."""
    recording, tracker, text = None, AlertTracker(threshold), ""
    windows = done = 0
    for entry in entries:
        stamp = entry.line.columns.get("tandem", {})
        if entry.start_s is None or entry.end_s is None:
            continue
        if not (entry.is_watched or "window" in stamp):
            continue
        span = _span_of(entry, entry.start_s, entry.end_s)
        recording = recording or Recording(entry.name, Span(**times(span, span)))
        if not recording.span.touches(span):
            _add_gap(recording, _between(recording.span, span), MISSING)
        if entry.state == STILL:
            recording.still_s += span.end_s - span.start_s
        elif entry.state == CAPTIONED:
            text = _text_of(entry)
            is_empty = bool(entry.answers) and not text
            recording.counts.update(
                cut=bool(entry.cut), warned=bool(entry.warnings), empty=is_empty
            )
        else:
            _add_gap(recording, span, entry.state)
        judged = {"alerts": entry.alerts, "skipped": entry.state, **times(span, span)}
        recording.alerts += [each for each in tracker.add("", judged) if not each.reason]
        if text and entry.state in (CAPTIONED, STILL):
            _add_note(
                recording, Note(**times(span, span), text=text, alerts=frozenset(tracker.raised))
            )
        recording.span.extend_to(span)
        windows, done = int(stamp.get("windows", 0)), done + 1
    if recording:
        recording.counts["unfinished"] = max(windows - done, 0)
    return recording


def times(first: Span, last: Span) -> dict[str, Any]:
    """The arguments for a span from the start of `first` to the end of `last`."""
    start = {"start_s": first.start_s, "start_time": first.start_time}
    return start | {"end_s": last.end_s, "end_time": last.end_time}


def _span_of(entry: Entry, start_s: float, end_s: float) -> Span:
    span = Span(start_s=start_s, end_s=end_s)
    if entry.is_watched:
        with suppress(KeyError, ValueError, TypeError):
            given = (entry.line.columns[name] for name in ("start_time", "end_time"))
            span.start_time, span.end_time = (datetime.fromisoformat(t).isoformat() for t in given)
    return span


def _between(earlier: Span, later: Span) -> Span:
    span = Span(start_s=earlier.end_s, end_s=later.start_s)
    span.start_time, span.end_time = earlier.end_time, later.start_time
    return span


def _text_of(entry: Entry) -> str:
    """One line, so that a caption cannot look like several notes."""
    answers = {name: text for name, text in entry.answers.items() if text.strip()}
    is_named = len(entry.answers) > 1
    text = "; ".join(f"{name}: {text}" if is_named else text for name, text in answers.items())
    return " ".join(text.encode(errors="replace").decode().split())


def _add_note(recording: Recording, note: Note) -> None:
    last = recording.notes[-1] if recording.notes else None
    if last and last.touches(note) and (last.text, last.alerts) == (note.text, note.alerts):
        last.extend_to(note)
    else:
        recording.notes.append(note)


def _add_gap(recording: Recording, span: Span, reason: str) -> None:
    last = recording.gaps[-1] if recording.gaps else None
    if last and last.touches(span) and last.reason == reason:
        last.extend_to(span)
    else:
        recording.gaps.append(Gap(**times(span, span), reason=reason))
