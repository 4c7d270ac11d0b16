"""Writes the Lark grammar of an answer that may call tools."""

import json
import re
from collections.abc import Collection, Mapping

from tandem_core import contract
from tandem_core.model.checkpoint import Json
from tandem_core.model.tool_formats import Tags, ToolFormat
from tandem_gateway.inputs import limits
from tandem_gateway.inputs.tools import schemas
from tandem_gateway.outputs.tool_parser import Value

_MAX_TAGGED_KEYS = 256
_MARK = re.compile("([\ud800-\udfff])")
_FITS_IN_TAGS = re.compile(r"[^<>\n]+")
_TAGGABLE = {"type", "properties", "required", "additionalProperties"}


class CallGrammar:
    """`functions` has the narrowed schema of each function that the model may call."""

    def __init__(self, format: ToolFormat, functions: Mapping[str, Json], *, is_parallel: bool):
        self.values: dict[str, dict[str, Value]] = {}  # See CallSyntax.
        self._format = format
        self._rules: list[str] = ["TEXT: /(?s:.+)/", "LEAD: /[ \\n]{1,2}/"]
        self._size = 0
        names = " | ".join(self._function(name, schema) for name, schema in functions.items())
        literal = self._literal
        self._rules.append(f"call: {literal(format.before_name)} ({names}) {literal(format.end)}")
        times = f"{{0,{format.max_calls - 1}}}" if format.max_calls else "*"
        more = f"({literal(format.separator + format.start)} call){times}" if is_parallel else ""
        self._rules.append(f"calls: call {more}")  # All that follows the first start.
        self._only_calls = f"LEAD? {literal(format.start)} calls"

    def calls_only(self) -> str:
        return self._source(self._only_calls)

    def calls_or_json(self, schema: Json) -> str:
        return self._source(f"{self._only_calls} | {self._json('response_format', schema)}")

    def calls_after_text(self, marker_ids: Collection[int]) -> str:
        """The text may have `marker_ids` in it, such as the tokens around a box."""
        start = self._format.marks.get(self._format.start)
        ids = sorted(each for each in marker_ids if not start or each != start.token_id)
        markers = f"(TEXT? <[{','.join(map(str, ids))}]>)*" if ids else ""
        return self._source(f"{markers} (TEXT? | {self._text_until(self._format.start)} calls)")

    def _source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _function(self, name: str, schema: Json) -> str:
        head, tags = self._literal(name + self._format.after_name), self._format.tags
        if not (tags and _is_taggable(schema)):
            return f"{head} {self._json(name, schema)}"
        self.values[name] = {}
        required = schema.get("required", [])
        arguments = [
            f"({self._argument(name, key, schema, tags)}){'' if key in required else '?'}"
            for key in schema["properties"]
        ]
        return self._rule(name, " ".join([head, *arguments]))

    def _argument(self, name: str, key: str, root: Json, tags: Tags) -> str:
        schema, ending = root["properties"][key], self._literal(tags.after_value)
        head = self._literal(tags.before_key + key + tags.before_value)
        choices, value = _as_text(schema, root)
        self.values[name][key] = value
        if value is Value.JSON:
            if any("$ref" in each for each in schemas.subschemas(schema)):
                schema = schema | {each: root[each] for each in schemas.DEFINITIONS if each in root}
            return f"{head} {self._json(name, schema)} {ending}"
        if choices is None:
            return f"{head} {self._text_until(tags.after_value)}"
        return f"{head} ({' | '.join(map(self._literal, choices))}) {ending}"

    def _text_until(self, ending: str) -> str:
        first, *others = _MARK.split(ending, maxsplit=1)
        if not first:
            return f"TEXT? {self._literal(ending)}"
        head = self._rule("text", f"TEXT? {self._literal(first)}", "[lazy]")
        return f"{head} {self._literal(''.join(others))}"

    def _json(self, label: str, schema: Json) -> str:
        options = {"x-guidance": contract.JSON_SPACING}
        return self._rule(label, f"%json {json.dumps(schema | options)}")

    def _rule(self, label: str, body: str, options: str = "") -> str:
        """Returns the rule's name. An error from the compiler quotes it."""
        self._size += len(body)
        limits.check_count(self._size, limits.MAX_GRAMMAR, "characters of tool grammar", "tools")
        name = f"tool-{re.sub('[^a-z0-9_]', '_', label.lower())}-{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        marks = self._format.marks
        return " ".join(
            f"<[{marks[each].token_id}]>" if each in marks else json.dumps(each, ensure_ascii=False)
            for each in _MARK.split(text)
            if each
        )


def _is_taggable(schema: Json) -> bool:
    """Tags can hold a fixed list of independent arguments. Any others are written as JSON."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    sections = tuple(f"#/{each}/" for each in schemas.DEFINITIONS)
    references = [str(each["$ref"]) for each in schemas.subschemas(schema) if "$ref" in each]
    return (
        schemas.keywords_of(schema) <= _TAGGABLE
        and (bool(properties) or schema.get("additionalProperties") is False)
        and len(properties) <= _MAX_TAGGED_KEYS
        and all(_FITS_IN_TAGS.fullmatch(key) for key in properties)
        and all(isinstance(each, dict) for each in properties.values())
        and all(isinstance(key, str) and key in properties for key in required)
        and all(each.startswith(sections) for each in references)
    )


def _as_text(schema: Json, root: Json) -> tuple[list[str] | None, Value]:
    """Returns the texts that an argument may be, or None for any, and how it is written.

    A string with other constraints keeps its quotes, so that the schema's compiler can apply them.
    """
    value = Value.TEXT
    match schema:
        case {"anyOf": [dict(one), {"type": "null"}]} if schemas.keywords_of(schema) == {"anyOf"}:
            schema, value = one, Value.TEXT_OR_NULL
        case {"type": ["string", "null"]} if "enum" not in schema:
            schema, value = schema | {"type": "string"}, Value.TEXT_OR_NULL
    schema = schemas.resolved(schema, root)
    keywords, choices = schemas.keywords_of(schema) - {"type"}, schema.get("enum")
    if not keywords and schema.get("type") == "string":
        return None, value
    is_enum = keywords == {"enum"} and schema.get("type", "string") == "string"
    if is_enum and isinstance(choices, list) and choices and all(map(_is_plain_word, choices)):
        return [*choices, "null"] if value is Value.TEXT_OR_NULL else choices, value
    return None, Value.JSON


def _is_plain_word(choice: object) -> bool:
    return (
        isinstance(choice, str) and choice.isprintable() and bool(_FITS_IN_TAGS.fullmatch(choice))
    )
