"""Finds the narrowest type that holds every value of a column without changing one."""

import math
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, Literal

from tandem.batch import exact_json
from tandem.batch.exact_json import Number

Kind = Literal["null", "boolean", "integer", "float", "string", "list", "object", "json"]

_KINDS: dict[type, Kind] = {bool: "boolean", str: "string", list: "list", dict: "object"}
_MAX_DEPTH = 6
_MAX_FIELDS = 100  # An object with more names is a lookup table, and its names have no limit.
_FLOAT_DIGITS = 15  # A float holds any number with this many digits.


class ColumnType:
    def __init__(self, depth: int = 0) -> None:
        self.fields: dict[str, ColumnType] = {}  # A list's items are the field "".
        self.count = 0  # Values that are not null.
        self._depth = depth
        self._kinds: set[Kind] = set()
        self._fits_float = True

    @property
    def kind(self) -> Kind:
        """`json` means that only text can hold all the values."""
        kinds = self._kinds
        if kinds == {"integer", "float"}:
            return "float" if self._fits_float else "json"
        # pandas reads nested integers as floats if one is missing.
        is_rounded = self._depth > 0 and not self._fits_float
        if len(kinds) > 1 or is_rounded or (kinds == {"object"} and not self.fields):
            return "json"
        return next(iter(kinds), "null")

    @property
    def has_text_for_other_values(self) -> bool:
        is_empty_object = self._kinds == {"object"} and not self.fields
        if self.kind == "json":
            return not is_empty_object
        return any(field.has_text_for_other_values for field in self.fields.values())

    def add(self, values: Sequence[Any]) -> None:
        values = [value for value in values if value is not None]
        types = set(map(type, values))
        if Number in types and "NaN" in values:
            values = [value for value in values if not is_nan(value)]
            types = set(map(type, values))
        self.count += len(values)
        if len(types) > 1 or (types & {list, dict} and self._depth == _MAX_DEPTH):
            self._kinds.add("json")
        elif types == {Number}:
            self._add_numbers(values)
        else:
            self._kinds.update(_KINDS[each] for each in types)

        if self._kinds == {"list"}:
            self._field("").add(list(chain.from_iterable(values)))
        elif self._kinds == {"object"}:
            names = dict.fromkeys(chain.from_iterable(values))
            if len(names.keys() | self.fields.keys()) > _MAX_FIELDS:
                self._kinds.add("json")
                return
            for name in names:
                self._field(name).add([value.get(name) for value in values])

    def _field(self, name: str) -> "ColumnType":
        return self.fields.setdefault(name, ColumnType(self._depth + 1))

    def _add_numbers(self, numbers: Sequence[str]) -> None:
        digits = "".join(numbers).replace("-", "")
        if max(map(len, numbers)) <= _FLOAT_DIGITS and digits.replace(".", "").isdecimal():
            self._kinds.add("float" if "." in digits else "integer")
            return
        for number in numbers:
            if number.lstrip("-").isdecimal():
                fits = len(number) <= 20 and -(2**63) <= int(number) < 2**63
                self._kinds.add("integer" if fits else "json")
                self._fits_float &= fits and abs(int(number)) <= 2**53
            else:
                self._kinds.add("float" if _is_float(number) else "json")


def is_nan(value: object) -> bool:
    """pandas writes NaN for an empty cell in a column of any type."""
    return type(value) is Number and value == "NaN"


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else exact_json.as_line(value)[:-1].decode()


def _is_float(number: str) -> bool:
    """Returns whether a float gives this number back, in its shortest form or with 17 digits."""
    value = float(number)
    if repr(value) == number or number.endswith("Infinity"):
        return True
    try:
        forms = (Decimal(repr(value)), Decimal(f"{value:.17g}"))
        return math.isfinite(value) and Decimal(number) in forms
    except ArithmeticError:  # The exponent is too large even for a Decimal.
        return False
