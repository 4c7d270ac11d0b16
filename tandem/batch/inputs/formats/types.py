"""What a format's reader takes and gives."""

import io
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from tandem.batch.errors import BatchStopped
from tandem.batch.files.locations import Location
from tandem.batch.files.types import Embedded, Stat


@dataclass(frozen=True, slots=True)
class InputFile:
    location: Location
    name: str  # Relative to the input's folder, so it stays the same when the data set is moved.
    shown: str  # For messages.
    column: str | None = None  # From --column.
    may_be_truncated: bool = False  # If true, a last JSON line that is partly written is ignored.

    def __str__(self) -> str:
        return self.shown


@dataclass(slots=True)
class Record:
    line: int  # In a format without lines, the number of the row.
    columns: dict[str, Any]
    # The files inside the input, by the path or the hash that `columns` has for each.
    embedded: Mapping[str, Embedded] | None = None
    error: str = ""
    column: str | None = None  # The column with its files, if the format decides that.
    origin: str = ""  # The name of its file, if the input has several.


@dataclass(frozen=True, slots=True)
class ShardFile(Embedded):
    """A file inside a tar or a Parquet file."""

    name: str
    stat: Stat
    shard: InputFile

    @abstractmethod
    def copy_to(self, target: IO[bytes]) -> None: ...

    def read(self) -> bytes:
        self.copy_to(data := io.BytesIO())
        return data.getvalue()

    def changed(self) -> BatchStopped:
        return BatchStopped(f"{self.shard} has changed since the job started. Run the job again.")
