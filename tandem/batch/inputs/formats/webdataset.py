"""Reads a WebDataset shard: a tar whose members form a row if their names match up to a dot."""

import json
import logging
import pickle
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tandem.batch import exact_json
from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_path_column, names_a_file
from tandem.batch.inputs.folder import is_hidden
from tandem.batch.inputs.formats import cursor, json_lines, signatures, tar
from tandem.batch.inputs.formats.streams import Stream
from tandem.batch.inputs.formats.types import InputFile, Record

_MAX_SIDE_BYTES = 4 * 1024 * 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Part:
    suffix: str
    value: Any  # A side file's content. For media and other binary files, the path.
    media: tar.Member | None = None
    error: str = ""


def read(file: InputFile, stream: Stream) -> Iterator[Record]:
    rows, skipped, joined = 0, _Count(), _Count()
    for key, parts in _samples(_parts(file, stream)):
        media = {part.value: part.media for part in parts if part.media}
        if not media:
            skipped.add(f"{key}.{parts[0].suffix}")
            continue
        if len(media) > 1 and not file.column:
            joined.add(key)
        paths = sorted(media)
        columns = {"path": paths if len(paths) > 1 else paths[0], "__key__": key}
        for part in sorted(parts, key=lambda part: part.suffix):
            if not part.media:
                is_taken = part.suffix in ("path", "__key__", "")
                columns[f"file.{part.suffix}" if is_taken else part.suffix] = part.value
        rows += 1
        error = next((part.error for part in parts if part.error), "")
        yield Record(rows, columns, media, error, column="path")
    if not rows and skipped.total:
        wanted = f"that ends in {file.column}" if file.column else "that is an image or a video"
        raise BatchError(f"{file} has no member {wanted}. It has others, such as {skipped.first}.")
    skipped.warn(file, "Samples skipped, because they have no image or video")
    joined.warn(file, "Samples whose files are captioned together (--column SUFFIX picks one)")


def _parts(file: InputFile, stream: Stream) -> Iterator[tuple[str, _Part]]:
    chosen = {each.strip(" .") for each in (file.column or "path").lower().split(",")}
    for number, (info, read) in enumerate(tar.members(file, stream)):
        name = re.sub(r"^(\.?/)+", "", info.name)
        if is_hidden(name):
            continue
        folder, slash, base = name.rpartition("/")
        stem, _, suffix = base.partition(".")
        key, path = folder + slash + stem, f"{file.name}/{name}"
        head = read(tar.SAMPLED_BYTES)
        error = "" if info.isfile() else f"{path} is a link. Use tar's -h and --hard-dereference"
        is_media = names_a_file(name) or signatures.is_media(head)
        is_media = is_media or (is_path_column(suffix) and b"\0" in head)
        if suffix.lower() in chosen - {"path"} or (is_media and "path" in chosen):
            if stream.is_compressed:
                member = tar.Member(
                    path, cursor.stat_of(tar.chunks(head, read)), file, number, None
                )
            else:
                member = tar.Member(path, tar.stat_of(info, head), file, number, info.offset)
            yield key, _Part(suffix, path, member, error)
        elif is_media or error or info.size > _MAX_SIDE_BYTES:
            yield key, _Part(suffix, path, error="" if is_media else error)
        else:
            yield key, _side_file(suffix, path, head + read(info.size - len(head)))


def _side_file(suffix: str, path: str, data: bytes) -> _Part:
    kind = suffix.rpartition(".")[2].lower()
    try:
        if kind not in ("json", "txt", "text") and b"\0" in data:
            return _Part(suffix, path)
        text = data.decode(json.detect_encoding(data))
        if kind == "json" or (
            kind in ("cls", "index") and re.fullmatch(r"-?(0|[1-9]\d*)\s*", text)
        ):
            if json_lines.is_too_deep({suffix: (value := exact_json.parse(text))}):
                raise ValueError("it is nested too deep")
            return _Part(suffix, value)
        return _Part(suffix, text)
    except UnicodeError:
        is_text = kind in ("json", "txt", "text")
        return _Part(suffix, path, error=f"{path} is not UTF-8" if is_text else "")
    except (ValueError, RecursionError) as error:
        return _Part(suffix, path, error=f"{path} is not JSON: {error}")


def _samples(parts: Iterable[tuple[str, _Part]]) -> Iterator[tuple[str, list[_Part]]]:
    """`tar c` does not keep a sample's members together, so a temporary file groups them."""
    with closing(sqlite3.connect("", check_same_thread=False)) as db:
        db.execute("CREATE TABLE parts (key, is_media, part)")
        db.executemany(
            "INSERT INTO parts VALUES (?, ?, ?)",
            ((ascii(key), bool(part.media), pickle.dumps((key, part))) for key, part in parts),
        )
        # In the order of the media, so that a compressed tar is read only once.
        first_media = "min(CASE WHEN is_media THEN rowid END) OVER (PARTITION BY key)"
        current, sample = "", dict[str, _Part]()
        for (stored,) in db.execute(f"SELECT part FROM parts ORDER BY {first_media}, key, rowid"):
            key, part = pickle.loads(stored)
            if sample and (key != current or part.suffix in sample):  # A key may be used twice.
                yield current, list(sample.values())
                sample = {}
            current, sample[part.suffix] = key, part
        if sample:
            yield current, list(sample.values())


@dataclass(slots=True)
class _Count:
    total: int = 0
    first: str = ""

    def add(self, name: str) -> None:
        self.total += 1
        self.first = self.first or name

    def warn(self, file: InputFile, what: str) -> None:
        if self.total:
            log.warning("%s", printable(f"{file}: {what}: {self.total}, such as {self.first}"))
