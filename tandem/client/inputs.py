"""The client's inputs: messages, media and options."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack, runtime_checkable

from PIL import Image

from tandem.client.results import ToolCall


@runtime_checkable
class Array(Protocol):
    """Pixels in a numpy array or a torch tensor: uint8, in RGB order."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> Any: ...


Content: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Array"


# Written out for editors and type checkers. A test keeps it equal to media_options.OPTIONS.
class MediaOptions(TypedDict, total=False):
    """An image ignores video options, and a video ignores image options. None means unset."""

    detail: Literal["auto", "low", "high"] | None
    min_dynamic_patch: int | None
    max_dynamic_patch: int | None
    min_pixels: int | None
    max_pixels: int | None
    shortest_edge: int | None
    longest_edge: int | None
    pages: str | int | Sequence[int] | None  # Such as "1-3,7".
    background: tuple[int, int, int] | None
    num_frames: int | None
    fps: float | None
    max_frames: int | None
    start_s: float | None
    end_s: float | None
    sampling: Literal["uniform", "keyframes", "motion"] | None
    reuse_still: bool | None
    reuse_threshold: float | None


class Options(MediaOptions, total=False):
    """The fields of the HTTP API. Media options here are the defaults for every item."""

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
    choices: Sequence[str] | None  # The answer must be one of these.
    regex: str | None  # The whole answer must match this.
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    max_media_tokens: int | None
    cache_salt: str | None


class CallOptions(Options, total=False):
    system: str | None  # A system message, which goes before the prompt.
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    timeout: float | None  # Seconds for the whole call. By default, the client's `timeout`.
    max_wait: float | None  # Seconds to wait for a limit of the API key, or to resume an answer.


class Media:
    """An image, a video or a document, with its own options. Its bytes tell the server which.

    `content` is a path, a file's bytes, a PIL image, an array, a data: URL, or an http:, https: or
    file: URL for the gateway to read. A list of images, or an array with four dimensions, is a
    video whose frames you have sampled at `fps`. `name` identifies the item in error messages.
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
    """One turn of a conversation. A string part is text, so give a file as a Path or as Media."""

    def __init__(
        self,
        role: Literal["system", "user", "assistant", "tool"],
        *parts: "Content | Media",
        reasoning_content: str = "",
        tool_calls: Sequence[ToolCall | Mapping[str, Any]] = (),
        tool_call_id: str = "",
    ) -> None:
        self.role = role
        self.parts = parts
        self.reasoning_content = reasoning_content
        self.tool_calls = tool_calls
        self.tool_call_id = tool_call_id

    def __repr__(self) -> str:
        arguments = [repr(self.role), *map(repr, self.parts)]
        for name in ("reasoning_content", "tool_calls", "tool_call_id"):
            if value := getattr(self, name):
                arguments.append(f"{name}={value!r}")
        return f"Message({', '.join(arguments)})"


Prompt: TypeAlias = str | Sequence[Message | Mapping[str, Any]]
Attachment: TypeAlias = "Content | Media"
# A prompt, a tuple of a prompt and its media, or a dict of "messages" and options.
MapItem: TypeAlias = "Prompt | tuple[Prompt, *tuple[Attachment, ...]] | Mapping[str, Any]"
