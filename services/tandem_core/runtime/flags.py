"""Command-line flags: the types of their values, and how a field of a dataclass declares one."""

import inspect
import json
import os
import re
import sys
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any

import click

from tandem_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    type: Any  # Anything that click accepts as a type.
    default: Any
    help: str
    short_name: str | None = None
    # click treats an empty variable as unset, which would turn off a security feature unnoticed.
    rejects_empty: bool = False
    # `tandem serve` chooses the value for each of its tiers, so it does not offer the flag.
    set_by_launcher: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"TANDEM_{self.key.upper()}"

    def check_not_empty(self, value: object) -> object:
        given = os.environ.get(self.variable) if value is None else value
        if self.rejects_empty and given == "":
            raise StartupError(
                f"--{self.name} ({self.variable}) is empty. Fill it in or remove it."
            )
        return value

    def parse(self, value: object) -> object:
        """Checks and converts a Python value as if it came from the command line."""
        try:
            return click.types.convert_type(self.type).convert(format_value(value), None, None)
        except click.BadParameter as error:
            raise StartupError(f"{self.key}={value!r}: {error.message}") from None


def setting(type: Any, default: Any, help: str, *, repr: bool = True, **options: Any) -> Any:
    """Declares a dataclass field that is also a flag. `options` are the other fields of Flag."""
    unnamed = Flag("", type, default, help, **options)
    return field(default=default, repr=repr, metadata={"flag": unnamed})


def flags_of(settings: Any) -> tuple[Flag, ...]:
    """Returns the flags of a dataclass. Its own come before inherited ones, as in --help."""
    declared = {each.name: each.metadata["flag"] for each in fields(settings) if each.metadata}
    keys = dict.fromkeys(key for cls in settings.__mro__ for key in inspect.get_annotations(cls))
    return tuple(
        replace(declared[key], name=key.replace("_", "-")) for key in keys if key in declared
    )


def format_value(value: object) -> str:
    """Writes a value as a user would type it on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


class Integer(click.ParamType[Any]):
    """Like click.IntRange, but does not show the bounds in --help.

    As in vLLM, 32k is 32,000 and 32K is 32,768. The suffixes m, g and t work in the same way.
    """

    name = "integer"

    def __init__(self, minimum: int, maximum: int = 2**31 - 1) -> None:
        self._range = click.IntRange(minimum, maximum)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if scaled := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT])", str(value)):
            number, suffix = scaled.groups()
            base = 1000 if suffix.islower() else 1024
            exact = Fraction(number) * base ** ("kmgt".index(suffix.lower()) + 1)
            value = exact.numerator if exact.denominator == 1 else value
        return self._range.convert(value, param, ctx)


class PositiveNumber(click.ParamType[Any]):
    name = "number"

    def __init__(self, maximum: float = sys.float_info.max) -> None:
        self._maximum = maximum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = click.FLOAT.convert(value, param, ctx)
        if number > self._maximum:
            self.fail(f"over {self._maximum:g}", param, ctx)
        return number if number > 0 else self.fail("not above 0", param, ctx)


class JsonObject(click.ParamType[Any]):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = json.loads(value)
        except ValueError as error:
            self.fail(f"not JSON: {error}", param, ctx)
        return parsed if isinstance(parsed, dict) else self.fail("not a JSON object", param, ctx)


class Repeated(click.types.StringParamType):
    """Text, for a flag that may be given several times. Its variable holds one value."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


class Devices(click.ParamType[Any]):
    name = "devices"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("auto", "cpu", "cuda"):
            return value
        numbers = [name.strip().removeprefix("cuda:") for name in value.split(",")]
        if not all(re.fullmatch("[0-9]|[1-9][0-9]", number) for number in numbers):
            self.fail("not auto, cpu, cuda, or GPUs such as cuda:0,cuda:1", param, ctx)
        if len(set(numbers)) < len(numbers):
            self.fail("it names a GPU twice", param, ctx)
        return ",".join(f"cuda:{number}" for number in numbers)


COUNT = Integer(1)
PORT = Integer(1, 65535)
SEED = Integer(-(2**63), 2**63 - 1)
AMOUNT = PositiveNumber()
SECONDS = PositiveNumber(maximum=1e7)  # Much larger values overflow the system's timers.
