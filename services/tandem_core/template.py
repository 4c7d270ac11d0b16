"""A checkpoint's chat template, run in a sandbox."""

from collections.abc import Iterable
from typing import NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tandem_core.checkpoint import Checkpoint, Json
from tandem_core.errors import InvalidRequest, StartupError

_PROBE = "Is this shown?"


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.json("tokenizer_config.json")
        file = checkpoint.folder / "chat_template.jinja"
        source = (
            file.read_text(encoding="utf-8")
            if file.exists()
            else (checkpoint.json("chat_template.json") or config).get("chat_template")
        )
        if not isinstance(source, str):
            raise StartupError(f"The model in {checkpoint.folder} has no chat template.")
        special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        # Templates are written for these whitespace rules.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            self._template = environment.from_string(
                source, globals={**special_tokens, "raise_exception": _refuse}
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The model's chat template is broken: {error}") from error
        read = jinja2.meta.find_undeclared_variables(environment.parse(source))
        # What a request may set. Special tokens are left out, as a user's text must stay text.
        self.variables = sorted(read - self._template.globals.keys() - {"messages"})
        # Given the form of content that it was not written for, a template drops it or quotes it.
        self._takes_strings = self._shows(_PROBE)
        if not self._takes_strings and not self._shows([{"type": "text", "text": _PROBE}]):
            raise StartupError("The model's chat template leaves out the text of a message.")

    def render(self, turns: Iterable[tuple[str, list[Json]]], variables: Json | None = None) -> str:
        """Each turn is a role and its content parts."""
        messages = [{"role": role, "content": self._form(parts)} for role, parts in turns]
        try:
            return self._render(messages, variables)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            if not variables:
                raise
            raise InvalidRequest(
                f"The model's chat template cannot use these chat_template_kwargs: {error}",
                param="chat_template_kwargs",
            ) from error

    def _form(self, parts: list[Json]) -> str | list[Json]:
        if any(part["type"] != "text" for part in parts):
            return parts
        text = "".join(part["text"] for part in parts)
        return text if self._takes_strings else [{"type": "text", "text": text}]

    def _shows(self, content: str | list[Json]) -> bool:
        try:
            return _PROBE in self._render([{"role": "user", "content": content}])
        except (jinja2.TemplateError, TypeError, InvalidRequest):
            return False

    def _render(self, messages: list[Json], variables: Json | None = None) -> str:
        defaults = {"messages": messages, "add_generation_prompt": True}
        return self._template.render(defaults | (variables or {}))


def _refuse(reason: str) -> NoReturn:
    raise InvalidRequest(f"The model's chat template refuses this: {reason}", param="messages")
