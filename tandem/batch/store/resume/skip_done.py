"""`--skip-done`: finds the rows that another tool's output has a caption for."""

import logging
import os
import sqlite3
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import find_columns, get_cell, is_blank
from tandem.batch.inputs.rows import Row, digest, read_rows
from tandem.batch.inputs.signatures import without_signatures
from tandem.batch.job import Job

log = logging.getLogger(__name__)


class SkipDone:
    def __init__(self, path: Path, column: str, job: Job, database: sqlite3.Connection) -> None:
        self._root = str(job.root.absolute() if isinstance(job.root, Path) else job.root)
        self._execute = database.execute
        self._execute("CREATE TABLE done_elsewhere (clip, prompt)")
        try:
            _, rows = read_rows(path, column, job.prompt_name, is_old_output=True)
        except BatchError:  # The other tool may have another name for the path column.
            _, rows = read_rows(path, None, job.prompt_name, is_old_output=True)
        has_captions = False
        for row in map(without_signatures, rows):
            # Some tools list only the finished rows. Others list all rows and fill in captions:
            # once a row has a caption column, the rows without one do not count as done.
            chosen, default = find_columns(tuple(row.columns), job.caption_name, "caption")
            caption = chosen or default
            if caption and not has_captions:
                has_captions = True
                self._execute("DELETE FROM done_elsewhere")
            is_done = not is_blank(row.columns[caption]) if caption else not has_captions
            if is_done and not row.error and is_blank(get_cell(row.columns, "error")):
                self._execute("INSERT INTO done_elsewhere VALUES (?, ?)", self._key(row))
        self._execute("CREATE INDEX done_by_clip ON done_elsewhere (clip)")
        if not has_captions:
            log.warning(
                "%s has no column %r, so every row in it without an error counts as done. If its "
                "captions have another name, give that to --caption-column",
                printable(str(path)),
                job.caption_name,
            )

    def claim(self, row: Row) -> bool:
        """Returns whether the row is done. Each line of the old file matches only one row."""
        claim = """DELETE FROM done_elsewhere WHERE rowid = (SELECT rowid FROM done_elsewhere
            WHERE clip = :clip AND (:prompt IS NULL OR prompt = :prompt) LIMIT 1)"""
        clip, prompt = self._key(row)
        return not row.error and self._execute(claim, {"clip": clip, "prompt": prompt}).rowcount > 0

    def _key(self, row: Row) -> tuple[str, str | None]:
        root = "" if "://" in row.path else self._root
        path = os.path.join(root, row.path.replace("\\", "/"))  # noqa: PTH118 (much quicker)
        clip = f"{os.path.normpath(path)}\0{row.start_s}\0{row.end_s}"
        return digest(clip), row.prompt and digest(row.prompt)
