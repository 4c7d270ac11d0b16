"""The columns of a watch's lines."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tandem.batch.questions.answers import columns_of
from tandem.batch.store.settings import FORMAT_VERSION
from tandem.client.results import Answer
from tandem.watch.sources.types import Failed, Gap, Window

Line = dict[str, Any]


def line_of(event: Window | Gap | Failed, columns: Mapping[str, Any]) -> Line:
    line: Line = {"source": event.source, "start_s": event.start_s}
    if not isinstance(event, Failed):
        line["end_s"] = event.end_s
        if event.time is not None:
            line["start_time"] = time_of_day(event.time)
            line["end_time"] = time_of_day(event.time + event.end_s - event.start_s)
    stamp: dict[str, object] = {"version": FORMAT_VERSION}
    if event.stream != event.source:
        stamp["stream"] = event.stream
    if event.version:
        stamp["file"] = event.version
    return {**line, **columns, "tandem": stamp}


def answer_columns(window: Window, answers: Mapping[str, Answer]) -> Line:
    """The server saw only the clip, so the frames' times are moved to the source's clock."""
    columns, shift_s = columns_of(answers), window.start_s - window.clip_start_s
    return columns | {"timestamps_s": [round(at + shift_s, 3) for at in columns["timestamps_s"]]}


def time_of_day(unix_time: float) -> str:
    local = datetime.fromtimestamp(round(unix_time, 3)).astimezone()
    return local.isoformat(timespec="milliseconds")
