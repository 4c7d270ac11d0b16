"""What the page shows of one line."""

from typing import Any

from tandem.batch.inputs.cells import files_in_cell
from tandem.batch.questions.answers import ADDED_COLUMNS
from tandem.export.column_types import as_text
from tandem.export.entries import Entry, without_secrets

_MAX_CELL_CHARACTERS = 1000  # A cell may hold an embedding or a whole document.
_NOT_CELLS = {*ADDED_COLUMNS, "start_s", "end_s", "finish_reasons"}


def item_of(entry: Entry) -> dict[str, Any]:
    return {
        "state": entry.state,
        "start": entry.start_s,
        "end": entry.end_s,
        # Pairs, because JavaScript reorders names that are numbers, and `__proto__` is no name.
        "answers": list(entry.answers.items()),
        "alerts": list(entry.alerts.items()),
        "cut": entry.cut,
        "problem": without_secrets(entry.problem),
        "warnings": list(map(without_secrets, entry.warnings)),
    }


def cells_of(entry: Entry) -> list[tuple[str, str]]:
    """The row's own columns, but not those that only name its files."""
    if entry.is_watched:
        return []
    cells = []
    for name, value in entry.line.columns.items():
        # The job's columns follow the row's own.
        if name in (*entry.answers, "finish_reason", "error"):
            break
        is_added = name in _NOT_CELLS or (name == "alerts" and entry.alerts)
        if not (is_added or (name == "skipped" and value == entry.state) or _is_file(value, entry)):
            text = without_secrets(as_text(value)) if value is not None else ""
            is_long = len(text) > _MAX_CELL_CHARACTERS
            cells.append((name, f"{text[:_MAX_CELL_CHARACTERS]}… (cut)" if is_long else text))
    return [(name, text) for name, text in cells if text]


def _is_file(value: object, entry: Entry) -> bool:
    try:
        files = files_in_cell(value)
    except ValueError:
        return False
    return bool(files) and set(files) <= set(entry.files)
