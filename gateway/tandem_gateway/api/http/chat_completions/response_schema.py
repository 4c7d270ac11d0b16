"""Describes Tandem's own part of a response in /openapi.json. Nothing is validated with it."""

from typing import Literal

from pydantic import BaseModel, Field


class MediaReport(BaseModel, extra="allow"):
    """One item as the model saw it."""

    kind: Literal["image", "video"]
    tokens: int
    width: int = Field(description="After resizing.")
    height: int = Field(description="After resizing.")
    timestamps_s: list[float] = Field(description="The time of each sampled frame of a video.")
    duration_s: float | None = Field(description="The length of the whole video.")
    warnings: list[str] = Field(description="What was damaged, skipped or assumed in the file.")
    pages: list[int] = Field(description="The pages of a document that were read, from 1.")
    page_count: int | None = Field(description="The pages in the whole document.")
    computed_share: float | None = Field(description="With reuse_still: the share of patches run.")


class ResponseWithMedia(BaseModel, extra="allow"):
    """Only `media` is listed here. In a stream, the first chunk has it."""

    media: list[MediaReport]
