"""Tells the client where a call may differ from what the model or its schema meant."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum


class Unit(StrEnum):
    CHARACTERS = "characters in a string"
    ITEMS = "items in a list"
    KEYS = "keys in an object"
    KEY_CHARACTERS = "characters in a key"
    DIGITS = "digits in a number"
    DECIMALS = "decimals in a number"


@dataclass(frozen=True, slots=True)
class SchemaChanges:
    """How a function's grammar differs from its schema."""

    added_limits: set[tuple[int, Unit]] = field(default_factory=set)
    dropped_keywords: set[str] = field(default_factory=set)

    def warnings(self, call: str, arguments: str) -> Iterator[str]:
        if dropped := ", ".join(sorted(self.dropped_keywords)):
            yield f"{call} may not match its schema, because Tandem cannot enforce {dropped}."
        if not self.added_limits:
            return
        with suppress(ValueError, RecursionError):  # A resumed answer may have any tokens.
            value = json.loads(
                arguments, parse_int=_Number, parse_float=_Number, object_pairs_hook=tuple
            )
            for size, unit in sorted(self.added_limits.intersection(_sizes_in(value))):
                yield f"{call} may be cut: it has {size} {unit}, which is Tandem's limit."


class _Number(str):
    """A number as the model wrote it."""


def _sizes_in(value: object) -> Iterator[tuple[int, Unit]]:
    match value:
        case _Number():
            whole, _, decimals = value.lstrip("-").partition(".")
            yield from ((len(whole), Unit.DIGITS), (len(decimals), Unit.DECIMALS))
        case str():
            yield len(value), Unit.CHARACTERS
        case list():
            yield len(value), Unit.ITEMS
            for item in value:
                yield from _sizes_in(item)
        case tuple():  # An object's pairs. A dict would not count a key that is repeated.
            yield len(value), Unit.KEYS
            for key, item in value:
                yield len(key), Unit.KEY_CHARACTERS
                yield from _sizes_in(item)
