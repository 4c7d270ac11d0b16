"""Reads the text of a chat template, from a model's folder or from --chat-template."""

import json
import re
from contextlib import suppress
from pathlib import Path

from tandem_core.errors import StartupError
from tandem_core.model.weight_files import read_json

_JINJA_TAG = re.compile("{[{%]")
_JSON_KEY = re.compile(r'"chat_template"\s*:')


def in_folder(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return _read(file)
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if (folder / name).exists() and (source := _template_in(read_json(folder / name))):
            return source
    return None


def from_flag(given: str) -> str:
    """As in vLLM, the value is a file or a file's text. That text may be Jinja or JSON."""
    is_text = _JINJA_TAG.search(given)
    name = "The --chat-template" if is_text else f"The --chat-template {given}"
    source = (given if is_text else _read(Path(given).expanduser())).removeprefix("\ufeff")
    # JSON that holds a template is often valid Jinja too, and would end up in each prompt.
    if _JSON_KEY.search(source):
        try:
            source = _template_in(json.loads(source)) or ""
        except ValueError as error:
            raise StartupError(f"{name} is not valid JSON: {error}") from error
    elif source.lstrip().startswith('"'):  # A value that was copied out of a JSON file.
        with suppress(ValueError):
            source = json.loads(source.rstrip().removesuffix(","))
    if source.lstrip().startswith("```"):
        raise StartupError(f"{name} starts with a Markdown code fence. Remove the fences.")
    if not _JINJA_TAG.search(source):
        raise StartupError(f"{name} has no Jinja template.")
    return source


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise StartupError(f"Cannot read the chat template {file}. Save it in UTF-8.") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the chat template {file}: {error}") from error


def _template_in(config: dict[str, object]) -> str | None:
    match config.get("chat_template"):
        case str(source) | {"default": str(source)}:
            return source
        case list(named):
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return source
    return None
