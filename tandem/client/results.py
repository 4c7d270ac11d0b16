"""What the client returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str
    max_model_len: int
    fingerprint: str  # Differs between any two models, fine-tunes and precisions.


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaReport:
    """One item as the model saw it."""

    kind: Literal["image", "video"]
    tokens: int
    width: int
    height: int
    timestamps_s: tuple[float, ...]
    duration_s: float | None  # Of a whole video, whatever part was sampled.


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
class Delta:
    """The next piece of one of the answers."""

    text: str
    reasoning_content: str = ""  # A thinking model's, which comes before its text.
    choice: int
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    reasoning_content: str = ""
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason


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
    choices: tuple[Choice, ...]  # As many as `n`.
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
        """What a thinking model wrote before `text`, which is empty if it got no further."""
        return self.choices[0].reasoning_content

    @property
    def finish_reason(self) -> FinishReason:
        """It is "length" if the answer was ended by max_tokens or by the context."""
        return self.choices[0].finish_reason

    def __str__(self) -> str:
        return self.text
