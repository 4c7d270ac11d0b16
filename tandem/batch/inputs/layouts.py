"""Decides what a job's input is: media files, metadata, shards or manifests. Yields its records."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tandem.batch.errors import BatchError, printable
from tandem.batch.files import locations
from tandem.batch.files.locations import Location
from tandem.batch.inputs import metadata, patterns
from tandem.batch.inputs.columns import names_a_file
from tandem.batch.inputs.folder import Names, files_in
from tandem.batch.inputs.formats.detect import PARQUET_NAME, TAR_NAME, read_file
from tandem.batch.inputs.formats.streams import STDIN
from tandem.batch.inputs.formats.types import InputFile, Record

# F.job.json stores these, so that a folder is read in the same way in every run.
FILES, METADATA, WEBDATASET, PARQUET = "files", "metadata", "webdataset", "parquet"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    layout: str
    records: Iterator[Record]
    column: str | None = None  # Set if the layout decides it.


def open_source(
    source: Location, column: str | None, layout: str | None, *, may_be_truncated: bool = False
) -> Source:
    """`layout` is that of the job's earlier runs, if there were any."""
    if source != STDIN and locations.is_folder(source):
        names = Names(files_in(source))
        return _open_many(source, names, lambda name: source / name, column, layout)
    if patterns.is_pattern(source):
        found = patterns.expand(source, patterns.folder_of(source))
        return _open_many(source, found, found.__getitem__, column, None, is_pattern=True)
    if names_a_file(source.name) and locations.is_file(source):
        return _media([source.name], column)
    shown = "Standard input" if source == STDIN else str(source)
    file = InputFile(source, source.name, shown, column, may_be_truncated)
    return Source(_layout_of(file.name) or FILES, read_file(file))


def _open_many(
    source: Location,
    names: Iterable[str],
    location_of: Callable[[str], Location],
    column: str | None,
    layout: str | None,
    *,
    is_pattern: bool = False,
) -> Source:
    def input_files(chosen: Iterable[str]) -> list[InputFile]:
        return [InputFile(at := location_of(name), name, str(at), column) for name in chosen]

    kinds = Counter(map(_layout_of, names))
    may_have_metadata = kinds.keys() == {METADATA} if is_pattern else layout in (None, METADATA)
    if kinds[METADATA] and may_have_metadata:
        files, columns = metadata.usable(input_files(filter(metadata.NAME.search, names)))
        if files:
            records = metadata.read(files, columns, filter(names_a_file, names))
            return Source(METADATA, records, column or ",".join(columns))
    if is_pattern and kinds.keys() <= {None, METADATA}:
        return Source(FILES, _read_all(input_files(names)))
    if layout is None:
        # img2dataset writes a Parquet file beside each tar. A README's picture may be there too.
        shards = WEBDATASET if kinds[WEBDATASET] else PARQUET
        layout = shards if kinds[shards] >= max(1, kinds[FILES]) else FILES
    if not kinds[layout]:
        wanted = "images or videos, and no PDFs" if layout == FILES else f"{layout} files"
        advice = "Is its disk mounted?"
        if layout == FILES and (other := next(iter(names), None)):
            advice = f"To read a manifest such as {other}, give it as INPUT."
        raise BatchError(f"{source} has no {wanted}. {advice}")
    _warn_of_skipped(names, layout)
    taken = (name for name in names if _layout_of(name) == layout)
    return (
        _media(taken, column) if layout == FILES else Source(layout, _read_all(input_files(taken)))
    )


def _layout_of(name: str) -> str | None:
    if names_a_file(name):
        return FILES
    if metadata.NAME.search(name):
        return METADATA
    if TAR_NAME.search(name):
        return WEBDATASET
    # Spark and Delta Lake keep unfinished files and logs in folders such as _temporary.
    is_log = re.search(r"(^|/)_(temporary|delta_log)/", name)
    return PARQUET if PARQUET_NAME.search(name) and not is_log else None


def _media(names: Iterable[str], column: str | None) -> Source:
    column = column or "path"
    return Source(FILES, (Record(0, {column: name}, column=column) for name in names))


def _read_all(files: Sequence[InputFile]) -> Iterator[Record]:
    for file in files:
        for record in read_file(file):
            record.origin = file.name
            yield record


def _warn_of_skipped(names: Iterable[str], layout: str) -> None:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for name in names:
        if (kind := _layout_of(name)) != layout:
            why = f"the input is read as {layout}"
            if layout == FILES:
                why = "they are not named like media or a PDF"
            if kind in (FILES, WEBDATASET) or (kind and layout == FILES):
                why = f"the input is read as {layout} (to read these, give them as INPUT)"
            counts[why] += 1
            examples.setdefault(why, name)
    for why, count in counts.items():
        log.warning(
            "Files skipped, because %s: %d, such as %s", why, count, printable(examples[why])
        )
