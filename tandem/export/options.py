"""The arguments of an export that a format may need."""

from dataclasses import dataclass
from pathlib import Path

THUMBNAILS = 1500  # One for each minute of a day.


@dataclass(frozen=True, slots=True)
class Options:
    out: Path
    source: str | None = None  # For subtitles.
    thumbnails: int = THUMBNAILS  # For HTML.
