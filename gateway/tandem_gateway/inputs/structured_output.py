"""Checks a request's regular expressions, and turns its regex or choices into a grammar."""

import json
import re
from contextlib import suppress

import llguidance

from tandem_core import contract
from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.v1.decoder_pb2 import LarkGrammar
from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.inputs import limits

# After "Assistant:" a model expects to write a space, which is removed from the answer. So the
# space is allowed, and it is required before an answer that starts with a space of its own.
_AFTER_A_SPACE = '" " ANSWER | (ANSWER & ~/(?s) .*/)'
# The compiler's time can grow with the square of the length.
_MAX_REGEX_CHARACTERS = 10_000
_MAX_REPETITIONS = 10_000  # In the patterns of schemas. A long list of words compiles quickly.
_OPEN_ESCAPE = re.compile(r"(?:[^\\]|\\.)*+\\", re.DOTALL)


def check_patterns(completion: Completion) -> None:
    """Limits the regular expressions in a request's JSON schemas."""
    patterns: list[str] = []

    def collect(schema: Json) -> Json:
        if isinstance(pattern := schema.get("pattern"), str):
            patterns.append(pattern)
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            patterns.extend(by_pattern)
        return schema

    schemas = [completion.sampling.json_schema, *(tool.parameters for tool in completion.tools)]
    if sum(map(len, schemas)) <= _MAX_REPETITIONS:
        return
    for schema in schemas:
        with suppress(ValueError):  # A later check reports it.
            json.loads(schema, object_hook=collect)
    text, param = "".join(patterns), "tools" if completion.tools else "response_format"
    limits.check_count(len(text), contract.MAX_SCHEMA_CHARACTERS, "characters in patterns", param)
    repetitions = sum(map(text.count, "?*+{"))
    limits.check_count(repetitions, _MAX_REPETITIONS, "of the signs ? * + { in patterns", param)


def grammar_of(completion: Completion) -> LarkGrammar | None:
    regex, choices = completion.regex, completion.choices
    if not (regex or choices):
        return None
    param = "regex" if regex else "choices"
    sampling = completion.sampling
    for other, is_set in (
        ("choices", regex and choices),
        ("a JSON schema", sampling.json_schema),
        ("min_tokens", sampling.min_tokens),
        ("ignore_eos", sampling.ignore_eos),
        ("tools", completion.tools and completion.tool_choice.mode != "none"),
    ):
        if is_set:
            message = f"{other} cannot go with {param}, which the whole answer must match."
            raise InvalidRequest(message, param=param)
    size = len(regex) + sum(len(choice) + 1 for choice in choices)
    limit = _MAX_REGEX_CHARACTERS if regex else contract.MAX_SCHEMA_CHARACTERS
    limits.check_count(size, limit, f"characters in {param}", param)
    if _OPEN_ESCAPE.fullmatch(regex):  # llguidance would drop it.
        raise InvalidRequest("regex ends with a backslash that escapes nothing.", param=param)
    if regex:
        answer = f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/"
    else:
        answer = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        answer = answer.replace("\x7f", r"\u007f")  # Lark needs it escaped, unlike JSON.
    is_begun = completion.continue_final_message
    source = f"start: WHOLE\nWHOLE: {'ANSWER' if is_begun else _AFTER_A_SPACE}\nANSWER: {answer}"
    return LarkGrammar(source=source, param=param, is_answer_begun=is_begun)
