"""Splits a command line or a config file into flags and values, as vLLM's parser does."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.cli.other_servers.rules import Rule, Takes, all_rules, own_flags
from tandem_core.errors import did_you_mean

_BOOLEANS = {"true": True, "false": False}


@dataclass(slots=True)
class Given:
    spelling: str
    rule: Rule
    value: Any  # A bool, a string or a list of strings, by what the rule takes.


@dataclass(slots=True)
class Parsed:
    given: list[Given] = field(default_factory=list)
    positional: list[str] = field(default_factory=list)
    # Each is a flag and a sentence. They never have a value, since that could be a secret.
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    asks_for_help: bool = False


def parse(arguments: list[str]) -> Parsed:
    parsed, unread = Parsed(), list(arguments)
    while unread:
        argument = unread.pop(0)
        if argument == "--":
            parsed.positional += unread
            break
        if argument in ("-h", "--help"):
            parsed.asks_for_help = True
        elif _is_flag(argument):
            _read_flag(re.sub(r"^-O(?=\d)", "-O=", argument), unread, parsed)
        else:
            parsed.positional.append(argument)
    return parsed


def parse_config(path: str) -> Parsed:
    """The file's keys are flags without their dashes."""
    import yaml

    parsed = Parsed()
    try:
        config = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        config = f"Cannot read {path}: {error.strerror}"
    except yaml.YAMLError as error:  # Its own message quotes the file, which may hold a key.
        line = error.problem_mark.line + 1 if getattr(error, "problem_mark", None) else 1  # type: ignore[attr-defined]
        config = f"{path} is not valid YAML at line {line}"
    else:
        config = config if isinstance(config, dict) else f"{path} must have lines of flag: value"
    if isinstance(config, str):
        parsed.problems.append(("--config", config))
        return parsed
    for key, value in config.items():
        if value is None or value == []:
            continue
        first, *others = map(_as_text, value if isinstance(value, list) else [value])
        _read_flag(f"--{key}={first}", others, parsed, joins_rest=True)
        if others:
            parsed.problems.append((f"--{key}", "It takes one value, and not a list"))
    return parsed


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _is_flag(argument: str) -> bool:
    return bool(re.match(r"--|-[A-Za-z]", argument))


def _read_flag(argument: str, unread: list[str], parsed: Parsed, joins_rest: bool = False) -> None:
    """Takes the flag's values from `unread`. As in argparse, `--a=b c` gives --a only one value."""
    written, has_value, value = argument.partition("=")
    spelling, *keys = written.split(".")
    values = [value] if has_value else []
    rule = _find_rule(spelling, parsed)
    if rule is None or (rule.takes is Takes.SEVERAL and (joins_rest or not has_value)):
        while unread and (joins_rest or not _is_flag(unread[0])):
            values.append(unread.pop(0))
    if rule is None:
        return
    if rule.takes is Takes.NOTHING:
        if not values and unread and unread[0].lower() in _BOOLEANS:
            values.append(unread.pop(0))
        if (is_on := _BOOLEANS.get(values[0].lower()) if values else True) is None or keys:
            parsed.problems.append((spelling, "It takes no value, other than true or false"))
        else:
            parsed.given.append(Given(spelling, rule, is_on == rule.is_on))
        return
    # A value of Tandem's own flag may start with a dash, as an API key can.
    if not values and unread and (spelling in own_flags() or not _is_flag(unread[0])):
        values.append(unread.pop(0))
    if not values:
        parsed.problems.append((spelling, "It needs a value"))
    elif keys and rule.takes is Takes.ONE:
        _add_dotted(Given(spelling, rule, values[0]), keys, parsed)
    elif keys:
        parsed.problems.append((spelling, "It takes no JSON, so it has no keys"))
    else:
        parsed.given.append(Given(spelling, rule, values[0] if rule.takes is Takes.ONE else values))


def _find_rule(spelling: str, parsed: Parsed) -> Rule | None:
    rules, name = all_rules(), spelling.replace("_", "-")
    if name in rules:
        return rules[name]
    # Both servers take the start of a flag, such as --tensor-parallel, if only one flag has it.
    longer = {other: rule for other, rule in rules.items() if other.startswith(name)}
    if name.startswith("--") and len({(rule.name, rule.is_on) for rule in longer.values()}) == 1:
        whole, rule = next(iter(longer.items()))
        parsed.notes.append((spelling, f"Read as {whole}"))
        return rule
    hint = did_you_mean(name, longer or rules)
    parsed.problems.append((spelling, f"There is no such flag.{hint}"))
    return None


def _add_dotted(given: Given, keys: list[str], parsed: Parsed) -> None:
    """`--a.b.c 1` adds {"b": {"c": 1}} to the JSON of --a. `--a.b+ x,y` adds to a list."""
    earlier = next((each for each in reversed(parsed.given) if each.rule is given.rule), None)
    *outer, last = keys
    try:
        place = whole = json.loads(earlier.value) if earlier else {}
        for key in outer:
            place = place.setdefault(key, {})
        if last.endswith("+"):
            place.setdefault(last[:-1], []).extend(given.value.split(","))
        else:
            place[last] = _json_or_text(given.value)
    except (ValueError, TypeError, AttributeError):
        parsed.problems.append((given.spelling, f"Its earlier value has no place for {last}"))
        return
    if earlier is None:
        parsed.given.append(earlier := given)
    earlier.value = json.dumps(whole)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text
