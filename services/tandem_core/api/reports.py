"""The contract's reports in the words that users see, the same over HTTP and in Python."""

from typing import Literal

from tandem_core.model.checkpoint import Json
from tandem_core.v1.media_pb2 import MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Timings

FINISH_REASONS: dict[int, Literal["stop", "length"]] = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
}


def media(report: MediaReport) -> Json:
    return {
        "kind": "video" if report.kind == MEDIA_KIND_VIDEO else "image",
        "tokens": report.tokens,
        "width": report.width,
        "height": report.height,
        "timestamps_s": tuple(report.timestamps_s),
        "duration_s": report.duration_s if report.HasField("duration_s") else None,
    }


def timings(spent: Timings) -> dict[str, float]:
    return {name: round(getattr(spent, name), 4) for name in spent.DESCRIPTOR.fields_by_name}
