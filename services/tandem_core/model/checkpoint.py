"""A model's files: finds them, reads the configs, and hashes the metadata."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

from tandem_core.errors import StartupError
from tandem_core.model import hub, template_files, weight_files
from tandem_core.model.families import FAMILIES, TextFamily
from tandem_core.model.quantization import Scheme, schemes_of
from tandem_core.model.weight_files import ADAPTER_CONFIG, MODEL_WEIGHTS, read_json

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# This is in the fingerprint, so a new value would stop stored jobs from resuming. A correction to
# how some files are read adds to their `MediaProbe.conversions` instead.
PREPROCESSING_VERSION = 1

_IDENTIFYING_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
)
_VIDEO_CONFIG = "video_preprocessor_config.json"
# A checkpoint without tokenizer.json stores its tokenizer in these files.
_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json")
# If an adapter's folder has a file of a key, then the key's and the value's files are read there.
_SAVED_TOGETHER = {
    ("tokenizer.json", "tokenizer.model", "vocab.json"): (
        "merges.txt",
        "tokenizer_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
    ),
    ("preprocessor_config.json", "processor_config.json"): (),
    (_VIDEO_CONFIG,): (),  # Some trainers save only the image processor.
    ("generation_config.json",): (),
}
_NO_ADAPTER = "none"

log = logging.getLogger(__name__)

Json = dict[str, Any]
Entry = TypeVar("Entry")


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        adapter: Path | None = None,
        chat_template: str | None = None,
        *,
        finds_adapter: bool = True,
    ) -> None:
        """`adapter` is a folder. `chat_template` is the text of a template."""
        self.folder = folder
        self.adapter = adapter
        if finds_adapter and (folder / ADAPTER_CONFIG).exists():
            if adapter not in (None, folder):
                raise StartupError(
                    f"Tandem merges one adapter, and there are two: in {folder} and in {adapter}."
                )
            self.adapter = folder
        self._given_template = chat_template
        self.config = self.json("config.json", required=True)

    @classmethod
    def find(
        cls,
        model: str,
        *,
        weights: bool = True,
        revision: str | None = None,
        adapter: str | None = None,
        chat_template: str | None = None,
    ) -> Self:
        """Opens a local folder or a model of the Hugging Face hub, which it downloads if needed."""
        template = template_files.from_flag(chat_template) if chat_template else None
        needs: hub.Needs = "weights" if weights else "configs"
        if adapter == _NO_ADAPTER:
            return cls(hub.folder_of(model, revision, needs), None, template, finds_adapter=False)
        adapter_folder = None
        if adapter:
            adapter_folder = hub.folder_of(adapter, None, "adapter" if weights else "configs")
            if not (adapter_folder / ADAPTER_CONFIG).exists():
                raise StartupError(f"The --adapter {adapter} has no {ADAPTER_CONFIG}.")
        folder = hub.folder_of(model, revision, needs)
        if not weights and _is_only_adapter(folder) and (folder / "config.json").exists():
            # The model's weights may be on the hub, and all tiers must come to the same result.
            folder = hub.folder_of(model, revision, "weights")
        if _is_only_adapter(folder) and adapter_folder in (None, folder):
            folder, adapter_folder = _base_of(folder, needs), folder
        return cls(folder, adapter_folder, template)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], *, weights: bool = True) -> Self:
        """`settings` has MODEL, and any of the fields of CheckpointSettings."""
        given = {key: settings.get(key) for key in ("revision", "adapter", "chat_template")}
        return cls.find(settings["model"], weights=weights, **given)

    def as_settings(self) -> Json:
        """Settings with which another process opens these same files, even if the hub changes."""
        return {
            "model": str(self.folder),
            "revision": "",  # None would let the child read TANDEM_REVISION.
            "adapter": str(self.adapter or _NO_ADAPTER),
            "chat_template": self._given_template,
        }

    def path(self, name: str) -> Path:
        """An adapter was trained with the tokenizer and the processor that are saved beside it."""
        main = next((key for key, rest in _SAVED_TOGETHER.items() if name in key + rest), ())
        if self.adapter and any((self.adapter / each).exists() for each in main):
            return self.adapter / name
        return self.folder / name

    def as_family(self, families: Mapping[str, Callable[[Self], Entry]]) -> Entry:
        """Finds this model's type in a tier's table of families, and calls that entry."""
        model_type = str(self.config.get("model_type"))
        if model_type not in families:
            raise StartupError(
                f"Models of type {model_type} are not supported. These are: {', '.join(families)}."
            )
        self.schemes()  # Refuses an unsupported quantisation.
        try:
            return families[model_type](self)
        except KeyError as error:
            raise StartupError(f"The model's configs lack the setting {error}.") from error

    def json(self, name: str, *, required: bool = False) -> Json:
        path = self.path(name)
        return read_json(path) if required or path.exists() else {}

    @cached_property
    def text_config(self) -> Json:
        """The language model's settings. Older configs have them at the top level."""
        return self.config.get("text_config") or self.config.get("llm_config") or self.config

    @cached_property
    def text_family(self) -> TextFamily:
        return FAMILIES.get(str(self.config.get("model_type")), TextFamily())

    @cached_property
    def chat_template(self) -> str | None:
        return self.other_template or self._own_template

    @property
    def template_name(self) -> str:
        """Says in an error where the chat template is from."""
        if self._given_template:
            return "The --chat-template"
        return f"The {'adapter' if self.other_template else 'model'}'s chat template"

    @cached_property
    def _own_template(self) -> str | None:
        built_in = self.text_family.template
        return built_in.source if built_in else template_files.in_folder(self.folder)

    @cached_property
    def other_template(self) -> str | None:
        """The template of --chat-template or of the adapter, unless it equals the model's own."""
        other = self._given_template
        if not other and self.adapter and not self.text_family.template:
            other = template_files.in_folder(self.adapter)
        return other if other and other != self._own_template else None

    def weight_files(self) -> list[Path]:
        indexed = [
            [self.folder / name for name in names]
            for names in weight_files.candidates(self.folder)
            if names[0] not in MODEL_WEIGHTS
        ]
        if not (files := weight_files.model_files(self.folder) or next(iter(indexed), [])):
            raise StartupError(
                f"The model in {self.folder} has no weights: neither "
                f"{' nor '.join(MODEL_WEIGHTS)}, nor an index of shards."
            )
        shards = {*self.folder.glob("*-of-*"), *chain(*indexed)} - set(files)
        unread = sorted(s.name for s in shards if s.suffix == files[0].suffix and s.exists())
        if unread and len(files) == 1:
            log.warning(
                "Reading %s, as transformers does, and not the shards beside it, such as %s",
                files[0].name,
                unread[0],
            )
        return files

    def schemes(self) -> list[Scheme]:
        """How layers may be quantised. Raises StartupError for a way that is not supported."""
        return schemes_of(self.config, self.text_config, self.json("hf_quant_config.json"))

    @cached_property
    def end_token_ids(self) -> list[int]:
        """The end-of-turn tokens that the configs list."""
        fallback = self.text_config.get("eos_token_id")
        ends = self.json("generation_config.json").get("eos_token_id", fallback)
        return [ends] if isinstance(ends, int) else ends or []

    @cached_property
    def metadata_digest(self) -> str:
        """Batch jobs store this hash, so it must never change for a supported model."""
        digest, names = hashlib.sha256(), list(_IDENTIFYING_FILES)
        if self.text_family.hashes_video_config:
            names.append(_VIDEO_CONFIG)
        if not self.path("tokenizer.json").exists():
            names += _TOKENIZER_FILES
        for name in names:
            if (path := self.path(name)).exists():
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        if self.other_template:
            digest.update(self.other_template.encode(errors="surrogateescape"))
        return digest.hexdigest()[:32]


def _is_only_adapter(folder: Path) -> bool:
    """Some trainers save the model's config.json with an adapter, but not the model's weights."""
    has_model = (folder / "config.json").exists() and weight_files.has_model(folder)
    return (folder / ADAPTER_CONFIG).exists() and not has_model


def _base_of(adapter: Path, needs: hub.Needs) -> Path:
    config = read_json(adapter / ADAPTER_CONFIG)
    remedy = "Give the unquantised base model as MODEL, and the adapter with --adapter."
    if not (name := config.get("base_model_name_or_path")):
        raise StartupError(f"{adapter} has only an adapter, which names no base model. {remedy}")
    base = partial(hub.folder_of, str(name), config.get("revision"))
    try:
        # QLoRA names a base in bitsandbytes. Refuse that before its weights are downloaded.
        Checkpoint(base("configs")).schemes()
        return base(needs)
    except StartupError as error:
        cause = str(error).removesuffix(".")
        raise StartupError(f"Cannot use the adapter's base {name}: {cause}. {remedy}") from error
