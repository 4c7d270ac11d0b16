"""A model's files: finding them, reading their metadata, and telling two models apart."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from tandem_core.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# Raise this when the same media and options come to give other pixels.
PREPROCESSING_VERSION = 1

_IDENTIFYING_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
)
_VIDEO_SETTINGS = "video_preprocessor_config.json"
# Without a tokenizer.json, these stand in for it.
_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The first of each is what a config that does not say is taken to mean.
_AWQ: dict[str, tuple[object, ...]] = {
    "quant_method": ("awq",),
    "bits": (4,),
    "version": ("gemm",),
    "format": ("gemm",),
    "zero_point": (True,),
    "group_size": (128, 64, 32),
}

log = logging.getLogger(__name__)

Json = dict[str, Any]
Entry = TypeVar("Entry")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.json("config.json", required=True)

    @classmethod
    def find(cls, model: str, *, weights: bool = True) -> Self:
        """Opens a folder, or a hub model, which is downloaded if need be."""
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(path.resolve())
        if path.exists() or model.startswith((".", "/", "~")):
            raise StartupError(f"The model {model} is not a folder.")
        return cls(_download(model, weights))

    def as_family(self, families: Mapping[str, Callable[[Self], Entry]]) -> Entry:
        """Reads the configs with the entry that a tier has for this model's type."""
        model_type = str(self.config.get("model_type"))
        if model_type not in families:
            raise StartupError(
                f"Models of type {model_type} are not supported. These are: {', '.join(families)}."
            )
        self.awq_group_size()
        try:
            return families[model_type](self)
        except KeyError as error:
            raise StartupError(f"The model's configs lack the setting {error}.") from error

    def json(self, name: str, *, required: bool = False) -> Json:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"Cannot read the model's {name}: {error}") from error

    @cached_property
    def text_config(self) -> Json:
        """The language model's settings, which are flat or under one of two names."""
        return self.config.get("text_config") or self.config.get("llm_config") or self.config

    def weight_files(self) -> list[Path]:
        """An index may be left over from the model that this one was converted from."""
        forms = []
        for single in _WEIGHT_FILES:
            if shards := self.json(f"{single}.index.json").get("weight_map"):
                forms.append([self.folder / name for name in sorted(set(shards.values()))])
            if (self.folder / single).exists():
                forms.append([self.folder / single])
        if forms:
            return next((files for files in forms if any(map(Path.exists, files))), forms[0])
        raise StartupError(
            f"The model in {self.folder} has no weights: neither {' nor '.join(_WEIGHT_FILES)}, "
            "nor an index of shards."
        )

    def awq_group_size(self) -> int:
        """Refuses any other quantisation than AWQ's usual one."""
        given = self.config.get("quantization_config") or self.text_config.get(
            "quantization_config"
        )
        settings: Json = {name: supported[0] for name, supported in _AWQ.items()} | (given or {})
        for name, supported in _AWQ.items():
            if str(settings[name]).lower() not in [str(value).lower() for value in supported]:
                raise StartupError(
                    f"The model is quantised with {name} {settings[name]}, and only "
                    f"{' or '.join(map(str, supported))} is supported. Take a 4-bit AWQ "
                    "checkpoint, or one that is not quantised."
                )
        return int(settings["group_size"])

    @cached_property
    def end_token_ids(self) -> list[int]:
        """The tokens with which the model ends its turn."""
        fallback = self.text_config.get("eos_token_id")
        ends = self.json("generation_config.json").get("eos_token_id", fallback)
        return [ends] if isinstance(ends, int) else ends or []

    @cached_property
    def metadata_digest(self) -> str:
        """Batch jobs have stored it, so it must stay what it is for a model that is served."""
        digest, names = hashlib.sha256(), list(_IDENTIFYING_FILES)
        if self.config.get("model_type") != "smolvlm":  # Which never reads them.
            names.append(_VIDEO_SETTINGS)
        if not (self.folder / "tokenizer.json").exists():
            names += _TOKENIZER_FILES
        for name in names:
            if (path := self.folder / name).exists():
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()[:32]


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", *["*.safetensors"] * weights]
    try:
        # What is on disk is used as it is: a start needs no network, and no model changes unasked.
        cached = Path(snapshot_download(model, allow_patterns=wanted, local_files_only=True))
        if _has_metadata(cached) and (not weights or _has_weights(cached)):
            return cached
    except (OSError, ValueError):
        pass
    log.info("Downloading %s", model)
    wanted += _TOKENIZER_FILES  # Not asked of the cache, as a tokenizer.json makes them needless.
    try:
        with _progress_bars() as bars:
            folder = Path(snapshot_download(model, allow_patterns=wanted, tqdm_class=bars))
            if weights and not _has_weights(folder):  # Only now, as some models have both formats.
                wanted.append("pytorch_model*.bin")
                folder = Path(snapshot_download(model, allow_patterns=wanted, tqdm_class=bars))
        return folder
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{model} is not a folder, and downloading it from the Hugging Face hub failed: {error}"
        ) from error


@contextmanager
def _progress_bars() -> Iterator[Any]:
    """The hub's client leaves its bars open, and they would then tear the lines that follow."""
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as opened:

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
                opened.callback(self.close)

        yield Bar


def _has_metadata(folder: Path) -> bool:
    """Another program, or a download that broke off, may have left only some of the files."""

    def has(*patterns: str) -> bool:
        return all(any(folder.glob(pattern)) for pattern in patterns)

    has_tokenizer = (
        has("tokenizer.json") or has("tokenizer.model") or has("vocab.json", "merges.txt")
    )
    configs = "config.json", "tokenizer_config.json", "generation_config.json", "*processor_*"
    return has_tokenizer and has(*configs)


def _has_weights(folder: Path) -> bool:
    try:
        return all(file.exists() for file in Checkpoint(folder).weight_files())
    except StartupError:
        return False
