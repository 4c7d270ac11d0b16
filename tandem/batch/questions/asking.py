"""The questions of a job, and the requests that they become for one row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.questions import row_options
from tandem.batch.questions.alerts import options_for_alert, prompt_for_alert
from tandem.batch.questions.answers import ADDED_COLUMNS, ALERT_PREFIX
from tandem.batch.questions.template import Template
from tandem_core.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class Question:
    """Send it as `client.ask(prompt, *media, **options)`.

    The media comes before the prompt. So if a row's questions are sent one after another, the later
    ones find it in the server's caches.
    """

    name: str  # The column for the answer, or `alerts.NAME`.
    prompt: str
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Questions:
    prompt: str | None = None
    prompt_template: str | None = None
    ask: Mapping[str, str] = field(default_factory=dict)
    alert: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None
    caption_name: str = "caption"
    options: Mapping[str, Any] = field(default_factory=dict)
    options_from_columns: bool = False

    def __post_init__(self) -> None:
        if self.template and self.prompt:
            raise BatchError("Give --prompt or --prompt-template, not both.")
        _check_named("ask", self.ask)
        _check_named("alert", self.alert)
        for name in (*self.ask, self.caption_name):
            if name.startswith(ALERT_PREFIX) or (name == "alerts" and self.alert):
                raise BatchError(f"An answer cannot have the name {name!r}, which is for --alert.")
        for name in self.ask:
            is_caption = name == self.caption_name and (self.prompt or self.template)
            if is_caption or name in (*ADDED_COLUMNS, "finish_reasons", "start_s", "end_s"):
                raise BatchError(f"--ask cannot use the name {name!r}, which has another use.")

    @cached_property
    def template(self) -> Template | None:
        return Template(self.prompt_template) if self.prompt_template else None

    @property
    def are_given(self) -> bool:
        """If false, each row needs its own prompt."""
        return bool(self.prompt or self.template or self.ask or self.alert)

    @cached_property
    def common_options(self) -> dict[str, Any]:
        return {**self.options, "system": self.system}

    def for_row(self, columns: Mapping[str, Any], own_prompt: str | None = None) -> list[Question]:
        """Raises InvalidRequest if a cell that the questions need is missing or invalid."""
        options = self.common_options
        if self.options_from_columns:
            options = row_options.override(options, row_options.options_of(columns))
        prompt = self.template.fill(columns) if self.template else own_prompt or self.prompt
        prompts = ({self.caption_name: prompt} if prompt else {}) | dict(self.ask)
        if not (prompts or self.alert):
            raise InvalidRequest("The row's prompt is empty.")
        return [Question(name, text, options) for name, text in prompts.items()] + [
            Question(ALERT_PREFIX + name, prompt_for_alert(text), options_for_alert(options))
            for name, text in self.alert.items()
        ]

    def taken_from(self, columns: Mapping[str, Any]) -> str:
        """What the template and the options take from a row. Keys hold it, so never change it."""
        if not (self.template or self.options_from_columns):
            return ""
        try:
            prompt = self.template.fill(columns) if self.template else ""
            options = row_options.options_of(columns) if self.options_from_columns else {}
        except InvalidRequest:
            return "faulty"
        return json.dumps([prompt, options], sort_keys=True)


def _check_named(flag: str, prompts: object) -> None:
    if not isinstance(prompts, Mapping):
        raise BatchError(f"{flag} must be a dict of prompts by name, not {prompts!r}.")
    for name, prompt in prompts.items():
        if not all(isinstance(text, str) and text.strip() for text in (name, prompt)):
            raise BatchError(f"--{flag} needs a name and a prompt, not {name!r} and {prompt!r}.")
