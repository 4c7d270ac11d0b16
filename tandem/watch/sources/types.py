"""What a source is told, and the events that it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, slots=True)
class Source:
    """One SOURCE of the command line."""

    kind: Literal["url", "file", "folder"]
    name: str  # It has no secret, and stays the same when a password changes.
    location: str = field(repr=False)  # It may have a password.


@dataclass(frozen=True, slots=True)
class Position:
    """How far earlier runs have come in one camera or file."""

    end_s: float  # The end of the last window or gap.
    is_finished: bool = False  # Whether `Finished` or `Failed` was given.
    version: str = ""  # That of the last event. Without it, a replaced file is not noticed.


@dataclass(frozen=True, slots=True)
class Plan:
    window_s: float
    overlap_s: float
    clips: Path  # A scratch folder. All sources can share it.
    origin: float  # The Unix time of the job's first start, which is 0 s in a live source.
    positions: Mapping[str, Position] = field(default_factory=dict)  # By an event's `source`.


@dataclass(frozen=True, slots=True)
class Window:
    source: str  # A camera's name, or a file's path. A replaced file is "PATH (2)", and so on.
    stream: str  # The camera, or the file's directory. Alerts continue along a stream.
    start_s: float
    end_s: float
    time: float | None  # The Unix time of `start_s`, only in a live source.
    clip: Path  # An MP4 file for most codecs. The receiver deletes it.
    clip_start_s: float  # A clip starts at a keyframe, so the window starts later in it.
    clip_end_s: float
    version: str = ""  # Tells a file from another that takes its name.


@dataclass(frozen=True, slots=True)
class Gap:
    """A time without frames. A long outage gives one gap for each window's length."""

    source: str
    stream: str
    start_s: float
    end_s: float
    time: float | None
    reason: str
    version: str = ""


@dataclass(frozen=True, slots=True)
class Failed:
    """The rest of a file cannot be read. No `Finished` follows."""

    source: str
    stream: str
    start_s: float  # The end of what could be read.
    reason: str
    version: str = ""


@dataclass(frozen=True, slots=True)
class Finished:
    """A file or a finished playlist has been read to its end.

    If the file grows later, more windows follow, and then another `Finished`.
    """

    source: str
    stream: str
    end_s: float
    version: str = ""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something to tell the user at once, such as a wrong password. It is not a result."""

    source: str
    message: str


Event = Window | Gap | Failed | Finished | Notice
