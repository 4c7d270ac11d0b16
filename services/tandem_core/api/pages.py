"""The `pages` option, such as 1-3,7, which picks pages of a document."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from tandem_core.errors import InvalidRequest
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MediaReport

_MAX_CHARACTERS = 2000
# Word processors replace a hyphen between numbers with an en dash.
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*([-\u2013])\s*([0-9]{1,9})?)?")


def ranges_of(text: str) -> list[tuple[int, int | None]]:
    """Each range's first and last page. A range such as 5- has no last page."""
    if len(text) > _MAX_CHARACTERS:
        message = f"pages has {len(text):,} characters, over the limit of {_MAX_CHARACTERS:,}."
        raise InvalidRequest(message, param="pages")
    ranges: list[tuple[int, int | None]] = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or not 1 <= int(match[1]) <= int(match[3] or match[1]):
            raise InvalidRequest(
                "pages must be numbers from 1 and rising ranges, such as 1-3,7 or 5-, not "
                f"{text[:100]!r}.",
                param="pages",
            )
        first, dash, last = match.groups()
        ranges.append((int(first), None if dash and not last else int(last or first)))
    return ranges


def chosen(text: str, page_count: int) -> list[int]:
    """The page numbers in the document's order, each once. An empty `text` takes every page."""
    numbers: list[int] = []
    for first, last in sorted(ranges_of(text or "1-"), key=lambda each: each[0]):
        if (last or first) > page_count:
            raise InvalidRequest(
                f"pages asks for page {last or first:,}, and the document has {page_count:,}.",
                param="pages",
            )
        numbers += range(max(first, numbers[-1] + 1 if numbers else 1), (last or page_count) + 1)
    return numbers


def as_text(numbers: Iterable[int]) -> str:
    """Writes rising page numbers as the option takes them."""
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return ",".join(_range_text([number for _, number in run]) for _, run in runs)


def was_heeded(item: Layout | MediaReport) -> bool:
    """A release that knows the option answers it with pages, or warns that the file has none."""
    return bool(item.pages or item.warnings)


def _range_text(run: Sequence[int]) -> str:
    return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])
