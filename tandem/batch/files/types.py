"""How a row names a file, and what is known of that file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import IO


@dataclass(frozen=True, slots=True)
class Stat:
    size: int
    tag: str  # Differs if the content may differ: a modification time or an ETag. Empty if unknown.
    modified_at: float | None  # As `time.time` counts.
    is_hash: bool = False  # If true, `tag` is the content's SHA-256.


class Embedded(ABC):
    """A file inside the input, such as a Parquet cell. It is pickled, so it holds no bytes."""

    name: str
    stat: Stat

    @abstractmethod
    def read(self) -> bytes: ...

    def copy_to(self, target: IO[bytes]) -> None:
        """Override it if the file need not be in memory all at once."""
        target.write(self.read())


FileRef = str | Embedded  # A string is a path or a URL, as the row has it.


@dataclass(frozen=True, slots=True)
class LocalFile:
    path: Path
    name: str  # For messages, so it has no credentials.
    stat: Stat  # Of the original, from before it was read.
