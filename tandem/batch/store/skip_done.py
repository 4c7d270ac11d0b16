"""`--skip-done`: finds the rows that another tool's output has a caption for."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import find_columns, get_cell, is_blank
from tandem.batch.inputs.rows import Row, read_rows
from tandem.batch.job import Job

_ClipKey = tuple[str, float | None, float | None]  # The absolute path, start_s and end_s.

log = logging.getLogger(__name__)


class SkipDone:
    def __init__(self, path: Path, column: str, job: Job) -> None:
        self._root = str(job.root.absolute())
        self._prompts: defaultdict[_ClipKey, list[str | None]] = defaultdict(list)
        try:
            _, rows = read_rows(path, column, job.prompt_name, is_old_output=True)
        except BatchError:  # The other tool may have another name for the path column.
            _, rows = read_rows(path, None, job.prompt_name, is_old_output=True)
        has_captions = False
        for row in rows:
            # Some tools list only the finished rows. Others list all rows and fill in captions:
            # once a row has a caption column, the rows without one do not count as done.
            chosen, default = find_columns(tuple(row.columns), job.caption_name, "caption")
            caption = chosen or default
            if caption and not has_captions:
                has_captions = True
                self._prompts.clear()
            is_done = not is_blank(row.columns[caption]) if caption else not has_captions
            if is_done and not row.error and is_blank(get_cell(row.columns, "error")):
                self._prompts[self._key(row)].append(row.prompt)
        if not has_captions:
            log.warning(
                "%s has no column %r, so every row in it without an error counts as done. If its "
                "captions have another name, give that to --caption-column",
                printable(str(path)),
                job.caption_name,
            )

    def claim(self, row: Row) -> bool:
        """Returns whether the row is done. Each line of the old file matches only one row."""
        prompts = self._prompts.get(self._key(row))
        if row.error or not prompts or (row.prompt is not None and row.prompt not in prompts):
            return False
        prompts.remove(row.prompt or prompts[0])
        return True

    def _key(self, row: Row) -> _ClipKey:
        path = os.path.join(self._root, row.path.replace("\\", "/"))  # noqa: PTH118 (much quicker)
        return os.path.normpath(path), row.start_s, row.end_s
