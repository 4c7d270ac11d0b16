"""The rows that another tool has captioned already."""

import os
from collections import defaultdict
from pathlib import Path

from tandem.batch.columns import cell
from tandem.batch.errors import BatchError
from tandem.batch.rows import Row, read_rows

_Clip = tuple[str, float | None, float | None]


class Takeover:
    def __init__(self, path: Path, column: str, caption_name: str, media_root: Path) -> None:
        self._root = str(media_root.absolute())
        self._prompts: defaultdict[_Clip, list[str | None]] = defaultdict(list)
        try:
            _, rows = read_rows(path, column, may_be_torn=True)
        except BatchError:
            _, rows = read_rows(path, None, may_be_torn=True)
        has_captions = False
        for row in rows:
            # Some tools list only what they have done. Others list all, and fill in captions.
            is_captioned = bool(cell(row.columns, caption_name) or cell(row.columns, "caption"))
            if not has_captions and (
                is_captioned or {caption_name, "caption"} & row.columns.keys()
            ):
                has_captions = True
                self._prompts.clear()
            if (is_captioned or not has_captions) and not (row.fault or cell(row.columns, "error")):
                self._prompts[self._clip(row)].append(row.prompt)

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
