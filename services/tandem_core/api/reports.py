"""Converts protobuf reports to plain values, so that HTTP and the Python client show the same."""

from collections.abc import Iterable
from typing import Literal

from tandem_core.model.checkpoint import Json
from tandem_core.v1.gateway_pb2 import ToolCall, ToolCallDelta, Usage
from tandem_core.v1.media_pb2 import MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    Timings,
)

FINISH_REASONS: dict[int, Literal["stop", "length", "tool_calls"]] = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def media(report: MediaReport) -> Json:
    has_share = report.HasField("computed_share")
    return {
        "kind": "video" if report.kind == MEDIA_KIND_VIDEO else "image",
        "tokens": report.tokens,
        "width": report.width,
        "height": report.height,
        "timestamps_s": tuple(report.timestamps_s),
        "duration_s": report.duration_s if report.HasField("duration_s") else None,
        "warnings": tuple(report.warnings),
        "pages": tuple(report.pages),
        "page_count": report.page_count if report.HasField("page_count") else None,
        "computed_share": round(report.computed_share, 4) if has_share else None,
    }


def add_tool_calls(calls: list[ToolCall], pieces: Iterable[ToolCallDelta]) -> None:
    """Extends the calls of an answer with those in one of its deltas."""
    for piece in pieces:
        while len(calls) <= piece.index:  # A resumed answer starts after its first calls.
            calls.append(ToolCall())
        calls[piece.index].MergeFrom(ToolCall(id=piece.id, name=piece.name))
        calls[piece.index].arguments += piece.arguments


def prompt_details(usage: Usage) -> dict[str, int]:
    """The text, image and video tokens add up to the prompt's."""
    return {
        "cached_tokens": usage.cached_tokens,
        "text_tokens": usage.prompt_tokens - usage.image_tokens - usage.video_tokens,
        "image_tokens": usage.image_tokens,
        "video_tokens": usage.video_tokens,
    }


def timings(message: Timings) -> dict[str, float]:
    return {name: round(getattr(message, name), 4) for name in message.DESCRIPTOR.fields_by_name}
