"""Chooses the format by the file's suffix, and replaces the file only when it is complete."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tandem.batch import extras
from tandem.batch.errors import BatchError
from tandem.batch.inputs.file_columns import has_files
from tandem.batch.inputs.rows import read_rows
from tandem.export.lines import CurrentLines, current_lines
from tandem.export.options import THUMBNAILS, Options
from tandem.export.stored_job import belongs_to_a_job

Writer = Callable[[CurrentLines, BinaryIO, Options], None]
TABLES, SUBTITLES = (".parquet", ".csv", ".jsonl"), (".srt", ".vtt")
FORMATS = (*TABLES, *SUBTITLES, ".html")  # Each has a module in `formats`.
_SAMPLED_ROWS = 100


@dataclass(frozen=True, slots=True)
class ExportReport:
    lines: int
    failed: int
    unfinished_rows: int
    has_skipped_rows: bool  # The rows of --skip-done have no line, so they count as unfinished.


def export(
    results: Sequence[Path], out: Path, *, source: str | None = None, thumbnails: int | None = None
) -> ExportReport:
    """`results` are the outputs of one job, or of several of its shards."""
    write = _writer(out)
    if source is not None and out.suffix.lower() not in SUBTITLES:
        raise BatchError("--source is only for .srt and .vtt files.")
    if thumbnails is not None and out.suffix.lower() != ".html":
        raise BatchError("--thumbnails is only for .html files.")
    options = Options(out, source, THUMBNAILS if thumbnails is None else thumbnails)
    try:
        _check_target(results, out)
        with current_lines(results) as lines:
            if out.exists() and _is_input(out, lines):
                raise BatchError(
                    f"{out} has this job's input, or is a manifest like it. Give another name."
                )
            with _replacing(out) as file:
                write(lines, file, options)
    except OSError as error:
        raise BatchError(f"Cannot write {out}: {error.strerror or error}.") from error
    has_skipped_rows = any("skip_done" in job.settings for job in lines.jobs)
    return ExportReport(lines.count, lines.failed, lines.unfinished_rows, has_skipped_rows)


def _writer(out: Path) -> Writer:
    if (suffix := out.suffix.lower()) not in FORMATS:
        raise BatchError(f"{out} must end in one of {', '.join(FORMATS)}.")
    if suffix == ".parquet":
        extras.require("pyarrow", "parquet", "Writing Parquet")
    write: Writer = import_module(f"tandem.export.formats{suffix}").write
    return write


def _check_target(results: Sequence[Path], out: Path) -> None:
    own = [*results, *(path.with_suffix(".errors.jsonl") for path in results if path.name)]
    is_read = out.exists() and any(path.exists() and path.samefile(out) for path in own)
    # If OUT is forgotten after several shards, the last of them is taken for it.
    if is_read or belongs_to_a_job(out) or belongs_to_a_job(Path(os.path.realpath(out))):
        raise BatchError(f"{out} is one of a job's own files. Give another name to export to.")
    if out.exists() and not out.is_file():
        raise BatchError(f"{out} is not a regular file.")


def _is_input(path: Path, lines: CurrentLines) -> bool:
    """A job does not record its input's name. An earlier export differs by its `tandem` column."""
    if path.suffix.lower() not in TABLES:
        return False
    column, prompt = lines.settings.get("column"), lines.settings.get("prompt_column", "prompt")
    try:
        _, rows = read_rows(path, column, prompt, is_old_output=True)
        first = [row for row in islice(rows, _SAMPLED_ROWS) if "tandem" not in row.columns]
    except BatchError:
        return False
    # Keys are not enough, because a template or a metadata file's folder also goes into them.
    cells = (cell for row in first for cell in row.columns.values())
    return lines.has_any(first) or any(map(has_files, cells))


@contextmanager
def _replacing(out: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(out))  # A symbolic link stays one.
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".tandem-export-{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
