"""A source's summary as JSON, and as text for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from tandem.batch.errors import printable
from tandem.batch.questions.intervals import Interval
from tandem.export.entries import FAILED
from tandem.summarize.recording import MISSING, Note, Recording, Span

_TIMES_SHOWN = 12
_GAPS = {
    FAILED: "windows failed",
    MISSING: "the job has no lines",
    "offline": "the camera was offline",
    "behind": "the server was behind",
}
_OF_WINDOWS = {
    "unfinished": "Windows that the job has not done yet",
    "cut": "Captions that were cut short by the job's --max-tokens",
    "empty": "Captions that are empty",
    "warned": "Captions with warnings about their media",
}
_OF_NOTES = {
    "divided": "Captions that are longer than the context, and were read in parts",
    "cut": "Summaries, at any level, that were cut short by --max-tokens",
    "quoted": "Summaries, at any level, that quote captions because the model only repeated them",
}


def as_json(
    recording: Recording, whole: Note | None, sections: Sequence[Note], counts: Counter[str]
) -> dict[str, Any]:
    gaps = [_times(gap) | {"reason": gap.reason} for gap in recording.gaps]
    warnings = []
    for reason in dict.fromkeys(gap["reason"] for gap in gaps):
        spans = _listed([gap for gap in gaps if gap["reason"] == reason])
        warnings.append(f"Left out, because {_GAPS.get(reason, f'it was {reason}')}: {spans}.")
    for labels, counted in ((_OF_WINDOWS, recording.counts), (_OF_NOTES, counts)):
        warnings += [f"{text}: {counted[key]:,}." for key, text in labels.items() if counted[key]]
    return {
        "source": recording.name,
        **_times(recording.span),
        "summary": whole.text if whole else "There are no captions to summarize.",
        "quoted": bool(whole and whole.is_quoted),
        "sections": [
            _times(note)
            | {"summary": note.text, "quoted": note.is_quoted, "alerts": sorted(note.alerts)}
            for note in sections
        ],
        "alerts": [
            {"name": alert.name, **_times(alert), "probability": alert.probability}
            for alert in recording.alerts
        ],
        "gaps": gaps,
        "still_s": round(recording.still_s, 3),
        "warnings": warnings,
    }


def as_text(source: Mapping[str, Any]) -> str:
    """Captions and names cannot send control codes to the terminal."""
    return "\n".join(map(printable, _lines(source)))


def _lines(source: Mapping[str, Any]) -> Iterator[str]:
    yield f"{source['source']}, {_span(source, with_date=True)}"
    yield source["summary"]
    if len(source["sections"]) > 1:
        yield ""
        for section in source["sections"]:
            alerts = f"[{', '.join(section['alerts'])}] " if section["alerts"] else ""
            yield f"  {_span(section, with_date=_has_days(source))}  {alerts}{section['summary']}"
    yield ""
    for name in dict.fromkeys(alert["name"] for alert in source["alerts"]):
        yield f"Alert {name}: {_listed([a for a in source['alerts'] if a['name'] == name])}."
    if source["still_s"]:
        yield f"Nothing changed for {_clock(source['still_s'])} in all."
    yield from (f"Warning: {warning}" for warning in source["warnings"])


def _times(span: Span | Interval) -> dict[str, Any]:
    times: dict[str, Any] = {"start_s": span.start_s, "end_s": span.end_s}
    if span.start_time and span.end_time:
        times |= {"start_time": span.start_time, "end_time": span.end_time}
    return times


def _listed(spans: Sequence[Mapping[str, Any]]) -> str:
    has_days = _has_days({**spans[-1], "start_time": spans[0].get("start_time", "")})
    shown = ", ".join(_span(span, with_date=has_days) for span in spans[:_TIMES_SHOWN])
    if len(spans) <= _TIMES_SHOWN:
        return shown
    total = _clock(sum(span["end_s"] - span["start_s"] for span in spans))
    return f"{shown} and {len(spans) - _TIMES_SHOWN:,} more, {total} in all"


def _has_days(span: Mapping[str, Any]) -> bool:
    return bool(span.get("start_time", "")[:10] != span.get("end_time", "")[:10])


def _span(span: Mapping[str, Any], *, with_date: bool) -> str:
    if "start_time" not in span:
        return f"{_clock(span['start_s'])} to {_clock(span['end_s'])}"
    start, end = (datetime.fromisoformat(span[name]) for name in ("start_time", "end_time"))
    start_date = f"{start:%F} " if with_date else ""
    end_date = f"{end:%F} " if _has_days(span) else ""
    return f"{start_date}{start:%T} to {end_date}{end:%T}"


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
