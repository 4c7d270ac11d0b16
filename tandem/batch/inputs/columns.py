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
_ANY_FILE_NAME = re.compile(r"\.[a-z]\w{1,4}\s*$", re.IGNORECASE)
_TIME_UNIT = r"(_?(time|timestamp|ts|t|s|ms|secs?|seconds?))*"
_NEAR_MISSES = {
    "start_s": re.compile(rf"(clip_|time_|t_)?(start|begin){_TIME_UNIT}"),
    "end_s": re.compile(rf"(clip_|time_|t_)?(end|stop){_TIME_UNIT}"),
    "prompt": re.compile(r"(user_|text_)?(prompt|question|query|instruction)(s|_text)?"),
}


def is_media_name(value: object) -> bool:
    return isinstance(value, str) and _MEDIA_NAME.search(value) is not None


def is_blank(value: object) -> bool:
    """NaN is how pandas writes a blank."""
    return value.strip() in ("", "NaN", "nan") if isinstance(value, str) else not value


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
        require_column(names, wanted, file)
        return wanted
    with_media = [name for name in names if any(is_media_name(cell(r, name)) for r in first_rows)]
    named = [name for name in names if is_path_column(name)]
    if set(named) & set(with_media):
        # A file of a kind that is not known here may still be the one that is meant.
        likely: list[str] = [
            name
            for name in named
            if name in with_media
            or any(_ANY_FILE_NAME.search(str(cell(row, name))) for row in first_rows)
        ]
    else:
        likely = named + with_media
    if len(likely) != 1:
        raise BatchError(
            f"Which column of {file} names the files: {_listed(likely or names)}? "
            "Choose with --column."
        )
    return likely[0]


def require_column(names: Sequence[str], wanted: str, file: str) -> None:
    if plain(wanted) not in map(plain, names):
        raise BatchError(f"{file} has no column {wanted!r}, only {_listed(names)}.")


def near_misses(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each name that seems meant for a column that is absent, with that column's name."""
    return [
        (name, meant)
        for meant, pattern in _NEAR_MISSES.items()
        if meant not in map(plain, names)
        for name in names
        if pattern.fullmatch(plain(name))
    ]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
