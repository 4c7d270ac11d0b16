"""A checkpoint's chat template, run in a sandbox, and the tokens that end a turn in it."""

from collections.abc import Iterable
from typing import NamedTuple

import jinja2

from tandem_core.errors import InvalidRequest, StartupError
from tandem_core.model import families, jinja
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.tokenizer import Tokenizer, named_tokens

_PROBE = "Is this shown?"
_FAILURES = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    ArithmeticError,
    LookupError,
    RecursionError,
)


class Turn(NamedTuple):
    role: str
    parts: list[Json]
    reasoning: str = ""


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        constants: Json = dict(named_tokens(checkpoint))
        if families.has_conversation_format(checkpoint):
            constants = {
                "bos_token": "",
                "format": families.conversation_of(checkpoint),
            } | constants
        try:
            self._template, read = jinja.compiled(template_source(checkpoint), constants)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The model's chat template is broken: {error}") from error
        # What a request may set. Special tokens are left out, as a user's text must stay text.
        self.variables = sorted(read - {"messages"})
        # Given the form of content that it was not written for, a template drops it or quotes it.
        self._takes_strings = self._shows(_PROBE)
        if not self._takes_strings and not self._shows([{"type": "text", "text": _PROBE}]):
            raise StartupError("The model's chat template leaves out the text of a message.")

    def render(self, turns: Iterable[Turn], variables: Json | None = None) -> str:
        messages = [
            {"role": turn.role, "content": self._form(turn.parts)}
            | ({"reasoning_content": turn.reasoning} if turn.reasoning else {})
            for turn in turns
        ]
        try:
            return self._render(messages, variables)
        except _FAILURES as error:
            param = "chat_template_kwargs" if variables else "messages"
            raise InvalidRequest(
                f"The model's chat template cannot use these {param}: {jinja.readable(error)}",
                param=param,
            ) from error

    def _form(self, parts: list[Json]) -> str | list[Json]:
        if any(part["type"] != "text" for part in parts):
            return parts
        text = "".join(part["text"] for part in parts)
        return text if self._takes_strings else [{"type": "text", "text": text}]

    def _shows(self, content: str | list[Json]) -> bool:
        try:
            return _PROBE in self._render([{"role": "user", "content": content}])
        except (*_FAILURES, InvalidRequest):
            return False

    def _render(self, messages: list[Json], variables: Json | None = None) -> str:
        defaults = {
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        return self._template.render(defaults | (variables or {}))


def template_source(checkpoint: Checkpoint) -> str:
    if families.has_conversation_format(checkpoint):
        return families.TEMPLATE
    if (file := checkpoint.folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        match checkpoint.json(name).get("chat_template"):
            case str(source) | {"default": str(source)}:
                return source
            case list(named):
                for entry in named:
                    match entry:
                        case {"name": "default", "template": str(source)}:
                            return source
    raise StartupError(f"The model in {checkpoint.folder} has no default chat template.")


def end_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    """The tokens with which the model ends its turn. Its configs do not always list them all."""
    ends = list(checkpoint.end_token_ids)
    if families.has_conversation_format(checkpoint):
        if families.END_OF_TURN not in tokenizer.markers:
            raise StartupError(
                f"The model's tokenizer lacks {families.END_OF_TURN}, which ends a turn in "
                "its conversation template. Check that its tokenizer_config.json is there."
            )
        ends.append(tokenizer.markers[families.END_OF_TURN])
    if not ends and (eos := named_tokens(checkpoint).get("eos_token", "")) in tokenizer.markers:
        ends.append(tokenizer.markers[eos])
    return list(dict.fromkeys(ends))
