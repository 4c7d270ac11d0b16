"""Which of a manifest's columns is which, however its name is spelled."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tandem.batch.errors import BatchError

_MEDIA_NAME = re.compile(
    r"\.(jpe?g|jfif|a?png|webp|avif|hei[cf]|tiff?|bmp|gif|mp4|m4v|mov|mkv|webm|avi|m?ts|m2ts"
    r"|mpe?g|3gp|flv|wmv|asf|ogv|mxf|vob)\s*$",
    re.IGNORECASE,
)
_PATH_COLUMN = re.compile(
    r"(video|image|img|media|clip|file)(_?(path|file|file_?name))?|path|file_?name"
)


def is_media_name(value: object) -> bool:
    return isinstance(value, str) and _MEDIA_NAME.search(value) is not None


def is_path_column(name: str) -> bool:
    return _PATH_COLUMN.fullmatch(plain(name)) is not None


def plain(name: str) -> str:
    """`Video Path`, `videoPath` and `VIDEO-PATH` are all `video_path`."""
    return re.sub(r"[\s_()-]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").casefold()


@lru_cache(1024)
def spellings(names: tuple[str, ...], *wanted: str) -> tuple[str | None, ...]:
    """How `names` has each of the wanted, if it does. An exact match wins."""
    by_plain = {plain(name): name for name in reversed(names)}
    return tuple(name if name in names else by_plain.get(plain(name)) for name in wanted)


def cell(columns: Mapping[str, Any], name: str) -> Any:
    [spelling] = spellings(tuple(columns), name)
    return None if spelling is None else columns[spelling]


def path_column(first_rows: Sequence[Mapping[str, Any]], wanted: str | None, file: str) -> str:
    by_plain = {plain(name): name for row in reversed(first_rows) for name in row}
    names = list(by_plain.values())
    if wanted is not None:
        if plain(wanted) not in by_plain:
            raise BatchError(f"{file} has no column {wanted!r}, only {_listed(names)}.")
        return wanted
    with_media = [name for name in names if any(is_media_name(cell(r, name)) for r in first_rows)]
    likely: list[str] = [name for name in with_media or names if is_path_column(name)] or with_media
    if len(likely) != 1:
        raise BatchError(
            f"Which column of {file} names the files: {_listed(likely or names)}? "
            "Choose with --column."
        )
    return likely[0]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
