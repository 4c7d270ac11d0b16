"""The rows that another tool has captioned already."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import cell, is_blank, spellings
from tandem.batch.inputs.rows import Row, read_rows
from tandem.batch.job import Job

_Clip = tuple[str, float | None, float | None]

log = logging.getLogger(__name__)


class SkipDone:
    def __init__(self, path: Path, column: str, job: Job) -> None:
        self._root = str(job.root.absolute())
        self._prompts: defaultdict[_Clip, list[str | None]] = defaultdict(list)
        try:
            _, rows = read_rows(path, column, job.prompt_name, is_old_output=True)
        except BatchError:
            _, rows = read_rows(path, None, job.prompt_name, is_old_output=True)
        has_captions = False
        for row in rows:
            # Some tools list only what they have done. Others list all, and fill in captions.
            own, usual = spellings(tuple(row.columns), job.caption_name, "caption")
            caption = own or usual
            if caption and not has_captions:
                has_captions = True
                self._prompts.clear()
            is_done = not is_blank(row.columns[caption]) if caption else not has_captions
            if is_done and not row.fault and is_blank(cell(row.columns, "error")):
                self._prompts[self._clip(row)].append(row.prompt)
        if not has_captions:
            log.warning(
                "%s has no column %r, so every row in it without an error counts as done. If its "
                "captions have another name, give that to --caption-column",
                printable(str(path)),
                job.caption_name,
            )

    def take(self, row: Row) -> bool:
        """Whether the row is done. One old line accounts for one row."""
        prompts = self._prompts.get(self._clip(row))
        if row.fault or not prompts or (row.prompt is not None and row.prompt not in prompts):
            return False
        prompts.remove(row.prompt or prompts[0])
        return True

    def _clip(self, row: Row) -> _Clip:
        path = os.path.join(self._root, row.path.replace("\\", "/"))  # noqa: PTH118 (much quicker)
        return os.path.normpath(path), row.start_s, row.end_s
