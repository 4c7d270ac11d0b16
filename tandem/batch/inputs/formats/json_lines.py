"""Reads JSONL."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.inputs.formats.streams import Stream, check_text
from tandem.batch.inputs.formats.types import InputFile, Record

_MAX_DEPTH = 200  # Storing and writing a row are recursive, and fail at about 500 levels.
KEY_ADVICE = "If the rows are under a key such as data, give only them: jq .data FILE"


def read(file: InputFile, stream: Stream) -> Iterator[Record]:
    for number, line in enumerate(stream.text, 1):
        line = line.removeprefix("\ufeff")  # Concatenated files can each start with a BOM.
        if not line.strip():
            continue
        try:
            columns = exact_json.parse(line)
            if not isinstance(columns, dict):
                raise ValueError("it has no braces")
        except (ValueError, RecursionError) as error:
            if file.may_be_truncated and line.startswith("{") and not line.endswith(("\n", "\r")):
                return
            check_text(line, file, number)
            cause = re.sub(r": line \d+ column \d+ \((.*)\)", r", \1", str(error))
            if line.rstrip().endswith(("{", "[")):
                cause = f"it runs over several lines. Join each row's with jq -c. {KEY_ADVICE}"
            raise BatchError(
                f"{file}, line {number}: this is not a JSON object: {cause}."
            ) from None
        check_text(line, file, number)
        yield record(file, number, columns)


def record(file: InputFile, line: int, columns: dict[str, Any]) -> Record:
    if is_too_deep(columns):
        raise BatchError(f"{file}, line {line}: it is nested over {_MAX_DEPTH} levels deep.")
    return Record(line, columns)


def is_too_deep(columns: dict[str, Any]) -> bool:
    level: list[Any] = [columns]
    for _ in range(_MAX_DEPTH):
        values = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True
