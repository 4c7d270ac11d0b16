"""Reads and writes JSON so that a row's numbers reach the output exactly as they were written."""

import json
from typing import Any


class Number(str):
    """A number's original text. A float would turn 1.10 into 1.1, and 1e400 into Infinity."""

    __slots__ = ()


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {max(names, key=names.count)!r} twice")
    return members


_decoder = json.JSONDecoder(
    parse_float=Number, parse_int=Number, parse_constant=Number, object_pairs_hook=_unique_members
)
parse, parse_prefix = _decoder.decode, _decoder.raw_decode
_encode_scalar = json.JSONEncoder(ensure_ascii=False).encode


def as_line(record: dict[str, Any]) -> bytes:
    line = _encode(record)
    for line_break in "\x85\u2028\u2029":  # JSON allows these, but some readers split at them.
        line = line.replace(line_break, f"\\u{ord(line_break):04x}")
    # UTF-8 cannot encode a lone surrogate. Python's backslash escape for one is valid JSON.
    return f"{line}\n".encode(errors="backslashreplace")


def plain(value: object) -> Any:
    """Returns the value with Python's own numbers in it."""
    return json.loads(_encode(value))


def _encode(value: object) -> str:
    """Like `json.dumps`, which has no way to write a Number's text without quotes."""
    if isinstance(value, Number):
        return value
    if isinstance(value, dict):
        members = [f"{_encode_scalar(name)}: {_encode(item)}" for name, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_encode, value)) + "]"
    return _encode_scalar(value)
