"""Finds a manifest's columns by name, ignoring case and spacing."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tandem.batch.errors import BatchError

_MEDIA_NAME = re.compile(
    r"\.(jpe?g|jfif|a?png|webp|avif|hei[cf]|tiff?|bmp|gif|mp4|m4v|mov|mkv|webm|avi|m?ts|m2ts"
    r"|mpe?g|3gp|flv|wmv|asf|ogv|mxf|vob)\s*$",
    re.IGNORECASE,
)
# A manifest may name each picture's source document. So a PDF counts only where no media is named.
_PDF_NAME = re.compile(r"\.pdf\s*$", re.IGNORECASE)
# The first release's rule for a manifest's column does not count these. Stored jobs rely on that.
_RARER_NAME = re.compile(
    r"\.(hif|hei[cf]s|avifs|jpe|h?26[45]|hevc|dav|mjpe?g|m2[pv]|m2t|3g2|f4v|qt|divx"
    r"|wtv|dv|y4m)$",
    re.IGNORECASE,
)
_MEDIA_COLUMN = re.compile(
    r"(video|image|img|media|clip|file)s?(_?(path|file|file_?name|ur[il]|bytes)s?)?"
    r"|(path|file_?name|ur[il])s?|bytes|jpe?g|png|webp|mp4|pdf"
)
_PATH_COLUMN = re.compile(
    r"(video|image|img|media|clip|file)(_?(path|file|file_?name))?|path|file_?name"
)
_ANY_FILE_NAME = re.compile(r"\.[a-z]\w{1,4}\s*$", re.IGNORECASE)
_TIME_UNIT = r"(_?(time|timestamp|ts|t|s|ms|secs?|seconds?))*"
# Names that users often give by mistake, for each column that a job reads. They get a warning.
_NEAR_MISSES = {
    "start_s": re.compile(rf"(clip_|time_|t_)?(start|begin){_TIME_UNIT}"),
    "end_s": re.compile(rf"(clip_|time_|t_)?(end|stop){_TIME_UNIT}"),
    "prompt": re.compile(r"(user_|text_)?(prompt|question|query|instruction)(s|_text)?"),
}

log = logging.getLogger(__name__)


def is_media_name(value: object) -> bool:
    return isinstance(value, str) and _MEDIA_NAME.search(value) is not None


def is_pdf_name(value: str) -> bool:
    return _PDF_NAME.search(value) is not None


def names_a_file(name: str) -> bool:
    """Whether the name has the suffix of an image, a video or a PDF."""
    return any(pattern.search(name) for pattern in (_MEDIA_NAME, _PDF_NAME, _RARER_NAME))


def is_blank(value: object) -> bool:
    """NaN counts as blank, because pandas writes it for an empty cell."""
    return value.strip() in ("", "NaN", "nan") if isinstance(value, str) else not value


def is_path_column(name: str) -> bool:
    return _PATH_COLUMN.fullmatch(normalize(name)) is not None


def is_media_column(name: str) -> bool:
    """Also true of names for lists, URLs and bytes."""
    return _MEDIA_COLUMN.fullmatch(normalize(name)) is not None


def normalize(name: str) -> str:
    """`Video Path`, `videoPath` and `VIDEO-PATH` all become `video_path`."""
    return re.sub(r"[\s_()-]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").casefold()


@lru_cache(1024)
def find_columns(names: tuple[str, ...], *wanted: str) -> tuple[str | None, ...]:
    """Returns each wanted name as it is spelled in `names`, or None. An exact match wins."""
    by_normalized = {normalize(name): name for name in reversed(names)}
    return tuple(name if name in names else by_normalized.get(normalize(name)) for name in wanted)


def get_cell(columns: Mapping[str, Any], name: str) -> Any:
    [spelling] = find_columns(tuple(columns), name)
    return None if spelling is None else columns[spelling]


def column_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """JSONL rows may spell one column in several ways. The earliest row's spelling is kept."""
    return list({normalize(name): name for row in reversed(rows) for name in row}.values())


def path_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The columns that may hold one path. Stored jobs rely on this rule, so never change it."""
    names = column_names(rows)

    def has_values_like(pattern: re.Pattern[str], name: str) -> bool:
        return any(pattern.search(str(get_cell(row, name))) for row in rows)

    by_name = [name for name in names if is_path_column(name)]
    by_value = [name for name in names if has_values_like(_MEDIA_NAME, name)]
    if set(by_name) & set(by_value):
        # A column such as `video_path` is still a candidate if its files have an unknown suffix.
        return [
            name for name in by_name if name in by_value or has_values_like(_ANY_FILE_NAME, name)
        ]
    return by_name + by_value or [name for name in names if has_values_like(_PDF_NAME, name)]


def check_columns(rows: Sequence[Mapping[str, Any]], prompt_name: str, file: str) -> None:
    """Raises if --prompt-column is missing. Warns of names such as "Start Time" for `start_s`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    is_prompt_chosen = normalize(prompt_name) != "prompt"
    if is_prompt_chosen and prompt_name:
        require_column(names, prompt_name, file)
    if "pages" in map(normalize, names):
        log.warning("The column 'pages' is not used. --pages picks the pages of every document")
    for expected, pattern in _NEAR_MISSES.items():
        if expected in map(normalize, names) or (expected == "prompt" and is_prompt_chosen):
            continue
        remedy = f"If it has seconds, call it {expected}"
        if expected == "prompt":
            remedy = "To use it, call it prompt or give --prompt-column"
        for name in names:
            if pattern.fullmatch(normalize(name)):
                log.warning("The column %r is not used. %s", name, remedy)


def require_column(names: Sequence[str], wanted: str, file: str) -> None:
    if normalize(wanted) not in map(normalize, names):
        raise BatchError(f"{file} has no column {wanted!r}, only {', '.join(map(repr, names))}.")
