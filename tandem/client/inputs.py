"""What a caller gives the client: messages, media and options."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from PIL import Image

Content: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image"


class MediaOptions(TypedDict, total=False):
    """Those for the other kind of media do not apply. None is the same as leaving one out."""

    detail: Literal["auto", "low", "high"] | None
    min_dynamic_patch: int | None
    max_dynamic_patch: int | None
    min_pixels: int | None
    max_pixels: int | None
    background: tuple[int, int, int] | None
    num_frames: int | None
    fps: float | None
    max_frames: int | None
    start_s: float | None
    end_s: float | None
    sampling: Literal["uniform", "keyframes", "motion"] | None


class Options(MediaOptions, total=False):
    """The HTTP API's fields. Media options here are for every item that has none of its own."""

    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    skip_special_tokens: bool | None
    response_format: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    max_media_tokens: int | None
    cache_salt: str | None


class Media:
    """An image or a video with options of its own. The server tells which it is from its bytes.

    `content` is a path, a file's bytes or a PIL image. A list of those is a video whose frames you
    have sampled, at `fps`. `name` is what errors call it. A string that is an http:, https: or
    file: URL is left to the gateway to read.
    """

    def __init__(
        self,
        content: "Content | Sequence[Content]",
        *,
        name: str | None = None,
        **options: Unpack[MediaOptions],
    ) -> None:
        self.content = content
        self.name = name
        self.options = options


class Message:
    """One turn of a conversation. Here a string is text, so give a file as a Path or as Media."""

    def __init__(
        self,
        role: Literal["system", "user", "assistant"],
        *parts: "Content | Media",
        reasoning_content: str = "",
    ) -> None:
        self.role = role
        self.parts = parts
        self.reasoning_content = reasoning_content

    def __repr__(self) -> str:
        reasoning = f", reasoning_content={self.reasoning_content!r}" * bool(self.reasoning_content)
        return f"Message({', '.join(map(repr, (self.role, *self.parts)))}{reasoning})"


Prompt: TypeAlias = str | Sequence[Message]
Attachment: TypeAlias = "Content | Media"
