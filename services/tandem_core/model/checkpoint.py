"""A model's files: finds or downloads them, reads the configs, and hashes the metadata."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from tandem_core.errors import StartupError
from tandem_core.model.families import FAMILIES, TextFamily
from tandem_core.model.quantization import Scheme, schemes_of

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
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

log = logging.getLogger(__name__)

Json = dict[str, Any]
Entry = TypeVar("Entry")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.json("config.json", required=True)

    @classmethod
    def find(cls, model: str, *, weights: bool = True) -> Self:
        """Opens a local folder or a model of the Hugging Face hub, which it downloads if needed."""
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(path.resolve())
        if path.exists() or model.startswith((".", "/", "~")):
            raise StartupError(f"The model {model} is not a folder.")
        return cls(_download(model, weights))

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
        path = self.folder / name
        if not required and not path.exists():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"Cannot read the model's {name}: {error}") from error

    @cached_property
    def text_config(self) -> Json:
        """The language model's settings. Older configs have them at the top level."""
        return self.config.get("text_config") or self.config.get("llm_config") or self.config

    @cached_property
    def text_family(self) -> TextFamily:
        return FAMILIES.get(str(self.config.get("model_type")), TextFamily())

    def weight_files(self) -> list[Path]:
        candidates = []
        for single in _WEIGHT_FILES:
            if shards := self.json(f"{single}.index.json").get("weight_map"):
                candidates.append([self.folder / name for name in sorted(set(shards.values()))])
            if (self.folder / single).exists():
                candidates.append([self.folder / single])
        # A converted model may still have the index of the original, whose shards do not exist.
        for files in candidates:
            if any(file.exists() for file in files):
                return files
        if candidates:
            return candidates[0]
        raise StartupError(
            f"The model in {self.folder} has no weights: neither {' nor '.join(_WEIGHT_FILES)}, "
            "nor an index of shards."
        )

    def schemes(self) -> list[Scheme]:
        """How layers may be quantised. Raises StartupError for a way that is not supported."""
        return schemes_of(self.config, self.text_config)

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
        if not (self.folder / "tokenizer.json").exists():
            names += _TOKENIZER_FILES
        for name in names:
            if (path := self.folder / name).exists():
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()[:32]


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja"]
    if weights:
        wanted.append("*.safetensors")
    try:
        # Prefer the cached copy, so that a start needs no network and never updates the model.
        cached = Path(snapshot_download(model, allow_patterns=wanted, local_files_only=True))
        if _has_metadata(cached) and (not weights or _has_weights(cached)):
            return cached
    except (OSError, ValueError):
        pass
    log.info("Downloading %s", model)
    wanted += _TOKENIZER_FILES  # A cached copy with tokenizer.json does not need these.
    try:
        with _progress_bars() as bars:
            folder = Path(snapshot_download(model, allow_patterns=wanted, tqdm_class=bars))
            # Some models have both formats, so download .bin files only if they are needed.
            if weights and not _has_weights(folder):
                wanted.append("pytorch_model*.bin")
                folder = Path(snapshot_download(model, allow_patterns=wanted, tqdm_class=bars))
        return folder
    except Exception as error:  # huggingface_hub also raises the errors of its HTTP library.
        raise StartupError(
            f"{model} is not a folder, and downloading it from the Hugging Face hub failed: {error}"
        ) from error


@contextmanager
def _progress_bars() -> Iterator[Any]:
    """Closes the progress bars that huggingface_hub leaves open. They would garble later logs."""
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as opened:

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
                opened.callback(self.close)

        yield Bar


def _has_metadata(folder: Path) -> bool:
    """Another program or an interrupted download may have cached only some of the files."""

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
