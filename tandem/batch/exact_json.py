"""JSON that carries a row's own values through unchanged."""

import json
from typing import Any


class Number(str):
    """As it was spelled. A float would turn 1.10 into 1.1, and 1e400 into Infinity."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {max(names, key=names.count)!r} twice")
    return members


parse = json.JSONDecoder(
    parse_float=Number, parse_int=Number, parse_constant=Number, object_pairs_hook=_object
).decode
_plain = json.JSONEncoder(ensure_ascii=False).encode


def as_line(record: dict[str, Any]) -> bytes:
    line = _spelled(record)
    for line_break in "\x85\u2028\u2029":  # JSON allows these, but some readers split at them.
        line = line.replace(line_break, f"\\u{ord(line_break):04x}")
    # Only a lone surrogate has no UTF-8, and Python's escape for it is also JSON's.
    return f"{line}\n".encode(errors="backslashreplace")


def _spelled(value: object) -> str:
    if isinstance(value, Number):
        return value
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_plain(k)}: {_spelled(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    return _plain(value)
