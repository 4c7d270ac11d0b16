"""What a reader and its parent tell each other. The reader waits for a reply to each message."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

HEARTBEAT_S = 0.5
LENGTH_BYTES = 4

Cause = Literal["password", "address", "replaced", "disk", "other"]


@dataclass(frozen=True, slots=True)
class Task:
    location: str = field(repr=False)
    kind: Literal["url", "file", "growing file"]
    window_s: float
    overlap_s: float
    origin: float


@dataclass(frozen=True, slots=True)
class Alive:
    """The reply says whether to go on."""


@dataclass(frozen=True, slots=True)
class AtEnd:
    """A growing file has no more bytes. The reply says whether to wait for more."""


@dataclass(frozen=True, slots=True)
class Started:
    """Frames begin, or begin again. The reply is the time up to which there are results."""

    at_s: float
    is_live: bool
    version: str
    reason: str  # Why there were no frames before.


@dataclass(frozen=True, slots=True)
class Clip:
    """The parent moves the clip's file away before it replies."""

    start_s: float
    end_s: float
    keyframe_s: float  # The time of the clip's first frame.
    suffix: str


@dataclass(frozen=True, slots=True)
class Ended:
    """The reply is the next task."""

    error: str = ""
    cause: Cause = "other"
    end_s: float = 0


Message = Alive | AtEnd | Started | Clip | Ended
Ask = Callable[[Message], Any]


class ReadError(Exception):
    """Its text has no part of a URL, so it can be shown."""

    def __init__(self, message: str, cause: Cause = "other") -> None:
        super().__init__(message)
        self.cause = cause


def encode(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
