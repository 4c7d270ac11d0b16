"""Joins the table and Tandem's own flags into one rule for each name."""

import enum
import re
from dataclasses import dataclass
from functools import cache, partial

from tandem import flags
from tandem.cli.other_servers import table
from tandem.cli.other_servers.conversions import Conversion, Meaning
from tandem_core.runtime.flags import Flag

_ALREADY = "Tandem works that way already"


class Takes(enum.Enum):
    NOTHING = ""
    ONE = "="
    SEVERAL = "..."


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    takes: Takes
    convert: Conversion
    is_on: bool = True  # For a switch. It is False for the --no- form.
    accepts_model: bool = False  # Whether the value may be MODEL, which then asks for nothing.


@cache
def own_flags() -> dict[str, Flag]:
    return {f"--{flag.name}": flag for flag in flags.SERVING}


@cache
def own_spellings() -> dict[str, str]:
    """Maps each name in --help to the flag's long name."""
    return {
        f"--{spelling}": name
        for name, flag in own_flags().items()
        for spelling in filter(None, (flag.name, flag.short_name))
    }


@cache
def all_rules() -> dict[str, Rule]:
    """By every spelling."""
    rules = {name: Rule(name, Takes.ONE, lambda _: Meaning()) for name in ("--model", "--config")}

    def add(entry: str, convert: Conversion) -> None:
        name, takes, values = split(entry)
        if takes is Takes.NOTHING:
            opposite = f"--no-{name[2:]}"
            rules.setdefault(opposite, Rule(name, takes, convert, is_on=False))
        rules[name] = Rule(name, takes, convert, accepts_model="MODEL" in values)

    for name, flag in own_flags().items():
        add(name if flag.type is bool else f"{name}=", partial(_own, name))
    for entry, conversion in table.CONVERTED.items():
        add(entry, conversion)
    for entry in table.ALWAYS.split():
        add(entry, _always)
    for reason, entries in table.UNNEEDED.items():
        for entry in entries.split():
            add(entry, partial(_unneeded, reason))
    for reason, entries in table.REFUSED.items():
        for entry in entries.split():
            if entry.startswith("--no-"):  # It has a better reason than `_always` gives.
                name = f"--{entry[5:]}"
                rules[entry] = Rule(name, Takes.NOTHING, partial(_refused, reason, []))
            else:
                add(entry, partial(_refused, reason, split(entry)[2]))
    return rules | {alias: rules[name] for alias, name in (own_spellings() | table.ALIASES).items()}


def split(entry: str) -> tuple[str, Takes, list[str]]:
    """Returns an entry's name, what it takes, and the values that are listed for it."""
    name, mark, values = re.findall(r"([\w-]+)(=|\.\.\.|)(.*)", entry)[0]
    return name, Takes(mark), values.split("|") if values else []


def _own(name: str, value: object) -> Meaning:
    return Meaning({name: value})


def _always(is_on: bool) -> Meaning:
    if not is_on:
        raise ValueError("Tandem always does this, and cannot turn it off. Leave it out")
    return Meaning(note="Tandem always does this")


def _unneeded(reason: str, value: object) -> Meaning:
    return Meaning(note=f"Not used. {reason}")


def _refused(reason: str, accepted: list[str], value: bool | str | list[str]) -> Meaning:
    text = " ".join(value) if isinstance(value, list) else str(value)
    if value is not False and text.lower() not in accepted:
        raise ValueError(reason)
    return Meaning(note=_ALREADY)
