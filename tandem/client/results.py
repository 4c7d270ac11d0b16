"""The types that the client returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str
    max_model_len: int
    fingerprint: str  # Differs between any two models, fine-tunes and precisions.


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaReport:
    """One image, video or document, after sampling and resizing."""

    kind: Literal["image", "video"]
    tokens: int
    width: int
    height: int
    timestamps_s: tuple[float, ...]
    duration_s: float | None  # Of the whole video, even if only a part was sampled.
    warnings: tuple[str, ...] = ()  # What was damaged, skipped or assumed.
    # For a document: the pages that were read, from 1. `width` and `height` are the first one's.
    pages: tuple[int, ...] = ()
    page_count: int | None = None  # Of the whole document.
    computed_share: float | None = None  # With reuse_still: the share of patches that were encoded.


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenCount:
    count: int
    max_model_len: int
    token_ids: tuple[int, ...]
    media: tuple[MediaReport, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    token_id: int
    piece: bytes  # A token may hold part of a character.
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object. It may be cut if the finish reason is not "tool_calls".


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallDelta:
    index: int  # Which of the answer's calls this continues.
    # These two are empty after a call's first delta.
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """The next piece of one of the answers."""

    text: str
    reasoning_content: str = ""  # A thinking model writes this before its text.
    choice: int
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason | None
    tool_calls: tuple[ToolCallDelta, ...] = ()
    warnings: tuple[str, ...] = ()  # Only in an answer's last delta.


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    reasoning_content: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason
    tool_calls: tuple[ToolCall, ...] = ()
    warnings: tuple[str, ...] = ()  # What may be cut in the calls, or may not match their schemas.


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    # These three are parts of prompt_tokens.
    cached_tokens: int
    image_tokens: int
    video_tokens: int
    reasoning_tokens: int = 0  # A part of completion_tokens.


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    choices: tuple[Choice, ...]  # There are `n` of them.
    usage: Usage
    media: tuple[MediaReport, ...]
    timings: Mapping[str, float]  # Seconds in each stage.
    request_id: str
    fingerprint: str

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning_content(self) -> str:
        """A thinking model's reasoning. If the model stopped during it, `text` is empty."""
        return self.choices[0].reasoning_content

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.choices[0].warnings

    @property
    def finish_reason(self) -> FinishReason:
        """This is "length" if the answer reached max_tokens or the context length."""
        return self.choices[0].finish_reason

    def __str__(self) -> str:
        return self.text
