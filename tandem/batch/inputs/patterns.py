"""Finds the files that INPUT names, and the folder that their relative paths start from."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tandem.batch.errors import BatchError
from tandem.batch.files import locations
from tandem.batch.files.locations import Location
from tandem.batch.files.url import Url
from tandem.batch.inputs.columns import names_a_file
from tandem.batch.inputs.formats.streams import STDIN

_MAGIC = re.compile(r"[*?\[]|\{.*(,|\.\.).*\}", re.DOTALL)
_BRACES = re.compile(r"\{.*(,|\.\.).*\}", re.DOTALL)


def join(names: Sequence[str]) -> str:
    """A shell expands a pattern that has no quotes. This makes one pattern of the names again."""
    if len(names) == 1:
        return names[0]
    if "-" in names:
        raise BatchError("Standard input (-) must be the only INPUT.")
    full = [name if "://" in name else str(Path(name).absolute()) for name in names]
    folder = "".join(os.path.commonprefix(full).rpartition("/")[:2])  # noqa: RUF071
    if not folder or folder.endswith("://"):
        raise BatchError("Several INPUTs must be on one machine, or in one bucket.")
    escaped = (re.sub(r"[\\{},]", r"\\\g<0>", name.removeprefix(folder)) for name in full)
    return f"{folder}{{{','.join(escaped)}}}"


def is_pattern(source: Location) -> bool:
    """A name that exists is never a pattern."""
    if isinstance(source, Path):
        return bool(_MAGIC.search(str(source))) and not os.path.lexists(source)
    magic = _BRACES if source.is_http else _MAGIC
    return bool(magic.search(source.key)) and not _exists(source)


def folder_of(source: Location) -> Location:
    if source == STDIN:
        return Path()
    if is_pattern(source):
        if isinstance(source, Path):
            return next(parent for parent in source.parents if locations.is_folder(parent))
        return Url(re.split(r"[*?\[{]", source.full)[0].rpartition("/")[0])
    if locations.is_folder(source):
        return source
    if isinstance(source, Url) and names_a_file(source.name):
        return source / ".."  # Unlike `parent`, it keeps the signature, which the one row needs.
    is_pipe = isinstance(source, Path) and (not source.is_file() or source.parent == Path("/dev"))
    return Path() if is_pipe else source.parent


def expand(source: Location, folder: Location) -> dict[str, Location]:
    """Returns the files by their paths from the folder, in the pattern's order."""
    found = {_relative(file, folder): file for file in _matches(source, folder)}
    if not found:
        raise BatchError(f"No file matches {source}.")
    return found


def _matches(source: Location, folder: Location) -> Iterator[Location]:
    from braceexpand import braceexpand

    text = source.full if isinstance(source, Url) else str(source.relative_to(str(folder)))
    try:
        choices = braceexpand(text)
    except ValueError:
        raise BatchError(f"{source} does not exist, and its braces do not match.") from None
    for choice in choices:
        file = Url(choice) if isinstance(source, Url) else folder / choice
        if _MAGIC.search(choice) and is_pattern(file):
            is_local = isinstance(file, Path)
            matches = locations.glob(Path(glob.escape(str(folder)), choice) if is_local else file)
            yield from (match for match in matches if not _is_written_by_a_job(match))
        elif isinstance(file, Path) and not file.exists():
            raise BatchError(f"{file} does not exist.")
        elif isinstance(file, Path) and file.is_dir():
            raise BatchError(f"{file} is a folder, so it must be the only INPUT.")
        elif not _is_written_by_a_job(file):
            yield file


def _relative(file: Location, folder: Location) -> str:
    if isinstance(file, Url) and isinstance(folder, Url):
        return file.key.removeprefix(folder.key).lstrip("/")
    return os.path.relpath(str(file), str(folder))


def _exists(url: Url) -> bool:
    return not url.is_http and (locations.is_file(url) or locations.is_folder(url))


def _is_written_by_a_job(file: Location) -> bool:
    """On the second run, `*.jsonl` also matches the output."""
    stem = re.sub(r"(\.errors|\.replaced)?\.jsonl$|\.job\.json$|\.order\.tsv$", "", file.name)
    is_local = isinstance(file, Path)
    return is_local and stem != file.name and locations.is_file(file.parent / f"{stem}.job.json")
