"""A checkpoint's chat template, and the tokens that end the model's turn."""

import copy
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple, Self

import jinja2
import jinja2.meta

from tandem_core.errors import InvalidRequest, StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.text.jinja import ChatEnvironment, error_text
from tandem_core.text.tokenizer import Tokenizer, named_tokens

_PROBE = "Is this shown?"
_RENDER_ERRORS = (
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
    tool_fields: Json = {}  # noqa: RUF012 - Either tool_calls or tool_call_id.


class ChatTemplate:
    """Renders as transformers does. Use `SafeTemplate` for text that will be tokenised."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.constants: Json = dict(named_tokens(checkpoint))
        if built_in := checkpoint.text_family.template:
            own = built_in.constants(checkpoint.config, checkpoint.json("tokenizer_config.json"))
            self.constants = own | self.constants
        self._source = template_source(checkpoint)
        self._escape: Callable[[Any], Any] = lambda value: value
        environment = ChatEnvironment(self.constants)
        try:
            self.syntax_tree = environment.parse(self._source)
            self._compiled = environment.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"{checkpoint.template_name} is broken at line {error.lineno}: {error.message}"
            ) from error
        # The variables that a request may set. Constants such as eos_token are not among them.
        undeclared = jinja2.meta.find_undeclared_variables(self.syntax_tree)
        self.variables = sorted(undeclared - {"messages", "strftime_now"})
        # A template takes a message's content as a string or as a list of parts. Given the other
        # form, it drops the text or quotes it.
        self._takes_strings = self._shows_probe(_PROBE)
        if not self._takes_strings and not self._shows_probe([{"type": "text", "text": _PROBE}]):
            raise StartupError(f"{checkpoint.template_name} leaves out the text of a message.")

    def compiled_in(self, environment: ChatEnvironment, escape: Callable[[Any], Any]) -> Self:
        """Returns a copy that runs in another environment, and escapes each value from the user."""
        other = copy.copy(self)
        other._compiled = environment.from_string(self._source)
        other._escape = escape
        return other

    def render(
        self, turns: Iterable[Turn], variables: Json | None = None, now: datetime | None = None
    ) -> str:
        context = {name: self._escape(value) for name, value in (variables or {}).items()}
        try:
            return self._render([self._message(turn) for turn in turns], context, now)
        except _RENDER_ERRORS as error:
            param = "chat_template_kwargs" if context.keys() - {"tools"} else "messages"
            raise InvalidRequest(
                f"The model's chat template cannot use these {param}: {error_text(error)}",
                param=param,
            ) from error

    def _message(self, turn: Turn) -> Json:
        message: Json = {"role": turn.role}
        if all(part["type"] == "text" for part in turn.parts):
            text = self._escape("".join(part["text"] for part in turn.parts))
            message["content"] = text if self._takes_strings else [{"type": "text", "text": text}]
        else:
            message["content"] = [
                part | {"text": self._escape(part["text"])} if part["type"] == "text" else part
                for part in turn.parts
            ]
        if turn.reasoning:
            message["reasoning_content"] = self._escape(turn.reasoning)
        if turn.tool_fields:
            message |= self._escape(turn.tool_fields)
        return message

    def _shows_probe(self, content: str | list[Json]) -> bool:
        try:
            return _PROBE in self._render([{"role": "user", "content": content}], {}, None)
        except (*_RENDER_ERRORS, InvalidRequest):
            return False

    def _render(self, messages: list[Json], context: Json, now: datetime | None) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        strftime = (now or datetime.now()).strftime
        return self._compiled.render(defaults | context, messages=messages, strftime_now=strftime)


def template_source(checkpoint: Checkpoint) -> str:
    if source := checkpoint.chat_template:
        return source
    raise StartupError(
        f"The model in {checkpoint.folder} has no default chat template. Give one with "
        "--chat-template."
    )


def check_shows_images(
    template: ChatTemplate, checkpoint: Checkpoint, tokenizer: Tokenizer
) -> None:
    """Some fine-tuning tools export the language model's template, which takes only text."""
    if checkpoint.text_family.template:  # Such a family marks an image's place in the text.
        return
    config = checkpoint.text_config | checkpoint.config
    token_id = config.get("image_token_id", config.get("image_token_index"))
    token = next((text for text, at in tokenizer.markers.items() if at == token_id), "")
    text = {"type": "text", "text": _PROBE}
    try:
        shown = template.render([Turn("user", [{"type": "image"}, text])])
    except InvalidRequest as error:
        problem = f"fails on a message with an image ({error_text(error.__cause__ or error)})"
    else:
        if checkpoint.other_template and "\\n" in shown:
            raise StartupError(
                f"{checkpoint.template_name} writes a backslash and an n in place of a line break. "
                "If it was copied out of a JSON file, give that file as the --chat-template."
            )
        if token in shown and shown != template.render([Turn("user", [text])]):
            return
        problem = f"does not write {token or 'a token'} for an image"
    raise StartupError(
        f"{checkpoint.template_name} {problem}. It may be for text only. Give the base model's "
        "template with --chat-template."
    )


def end_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    """The tokens that end the model's turn. The model's configs do not always list them all."""
    ends = list(checkpoint.end_token_ids)
    if built_in := checkpoint.text_family.template:
        if built_in.end_of_turn not in tokenizer.markers:
            raise StartupError(
                f"The model's tokenizer lacks {built_in.end_of_turn}, which ends a turn in "
                "its conversation template. Check that its tokenizer_config.json is there."
            )
        ends.append(tokenizer.markers[built_in.end_of_turn])
    if (end_of_turn := checkpoint.text_family.end_of_turn) in tokenizer.markers:
        ends.append(tokenizer.markers[end_of_turn])
    if not ends:
        eos_token = named_tokens(checkpoint).get("eos_token", "")
        if eos_token in tokenizer.markers:
            ends.append(tokenizer.markers[eos_token])
    return list(dict.fromkeys(ends))
