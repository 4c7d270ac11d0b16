"""The columns that a row gains from the answers to its questions."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict
from typing import Any

from tandem.batch.questions.alerts import probability
from tandem.client.results import Answer, MediaReport

# An output line has the row's own columns, the answers, and some of these columns.
ADDED_COLUMNS = ("finish_reason", "usage", "timestamps_s", "timings", "error", "tandem")
ALERT_PREFIX = "alerts."


def columns_of(answers: Mapping[str, Answer], taken: Container[str] = ()) -> dict[str, Any]:
    """`answers` are about the same media. `taken` has the names of the row's own columns."""
    texts = texts_of(answers)
    reasons = {name: answer.finish_reason for name, answer in texts.items()}
    media = media_of(answers)
    columns: dict[str, Any] = {name: answer.text for name, answer in texts.items()}
    if alerts := alerts_of(answers):
        columns["alerts"] = alerts
    columns |= {
        "finish_reason": "length" if "length" in reasons.values() else "stop",
        "usage": _sum(asdict(answer.usage) for answer in answers.values()),
        "timestamps_s": next((item.timestamps_s for item in media if item.timestamps_s), ()),
        "timings": _sum(answer.timings for answer in answers.values()),
    }
    if len(texts) > 1:
        columns["finish_reasons"] = reasons
    reported: dict[str, Any] = _reported(media[0])
    if len(media) > 1:
        each = [{"timestamps_s": item.timestamps_s, **_reported(item)} for item in media]
        reported = {"media": each}
    # A stored job may use these names itself, and its columns must keep their meaning.
    for name, value in (reported | {"warnings": warnings_of(answers)}).items():
        columns[f"media_{name}" if name in taken or name in answers else name] = value
    return columns


def texts_of(answers: Mapping[str, Answer]) -> dict[str, Answer]:
    return {name: answer for name, answer in answers.items() if not name.startswith(ALERT_PREFIX)}


def alerts_of(answers: Mapping[str, Answer]) -> dict[str, float | None]:
    return {
        name.removeprefix(ALERT_PREFIX): probability(answer)
        for name, answer in answers.items()
        if name.startswith(ALERT_PREFIX)
    }


def media_of(answers: Mapping[str, Answer]) -> tuple[MediaReport, ...]:
    return next(iter(answers.values())).media


def warnings_of(answers: Mapping[str, Answer]) -> list[str]:
    """With several files, each warning starts with its file's place in the row."""
    media = media_of(answers)
    return [
        f"File {number}: {warning}" if len(media) > 1 else warning
        for number, item in enumerate(media, 1)
        for warning in item.warnings
    ] + [
        f"The alert {name!r} has no value, because the model would have said neither yes nor no."
        for name, value in alerts_of(answers).items()
        if value is None
    ]


def _reported(item: MediaReport) -> dict[str, Any]:
    reported: dict[str, Any] = {"pages": item.pages} if item.pages else {}
    if item.computed_share is not None:
        reported["computed_share"] = item.computed_share
    return reported


def _sum(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
