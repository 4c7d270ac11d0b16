"""A model's files: finding them, reading their metadata, and telling two models apart."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
_SAMPLE_BYTES = 1024

log = logging.getLogger(__name__)

Json = dict[str, Any]
Entry = TypeVar("Entry")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    start: int
    end: int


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

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        shards = self.json("model.safetensors.index.json").get("weight_map", {}).values()
        return {
            name: tensor
            for file in sorted(set(shards)) or ["model.safetensors"]
            for name, tensor in _read_header(self.folder / file).items()
        }

    @cached_property
    def end_token_ids(self) -> list[int]:
        """The tokens with which the model ends its turn."""
        fallback = self.text_config.get("eos_token_id")
        ends = self.json("generation_config.json").get("eos_token_id", fallback)
        return [ends] if isinstance(ends, int) else ends or []

    @cached_property
    def metadata_digest(self) -> str:
        digest = hashlib.sha256()
        for name in _IDENTIFYING_FILES:
            if (path := self.folder / name).exists():
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()[:32]

    def fingerprint(self, dtype: str) -> str:
        """Fine-tunes share their configs, so a little of every tensor goes in too."""
        digest = hashlib.sha256(f"{self.metadata_digest} {dtype} {PREPROCESSING_VERSION}".encode())
        for name, tensor in sorted(self.tensors.items()):
            size = min(_SAMPLE_BYTES, tensor.end - tensor.start)
            with tensor.file.open("rb", buffering=0) as file:
                file.seek((tensor.start + tensor.end - size) // 2)
                digest.update(name.encode() + file.read(size))
        return digest.hexdigest()[:32]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    """The safetensors library does not say where in the file a tensor lies."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(data_start, size) - 8))
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the model's weights in {path.name}: {error}") from error
    tensors = {
        name: StoredTensor(path, tuple(at["shape"]), *(data_start + n for n in at["data_offsets"]))
        for name, at in header.items()
        if name != "__metadata__"
    }
    if (needed := max((tensor.end for tensor in tensors.values()), default=0)) > size:
        raise StartupError(f"{path} is cut short: it has {size:,} of {needed:,} bytes.")
    return tensors


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", *["*.safetensors"] * weights]
    try:
        # What is on disk is used as it is: a start needs no network, and no model changes unasked.
        cached = Path(snapshot_download(model, allow_patterns=patterns, local_files_only=True))
        if _is_complete(cached, weights):
            return cached
    except (OSError, ValueError):
        pass
    log.info("Downloading %s", model)
    try:
        with _progress_bars() as bars:
            return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=bars))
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


def _is_complete(folder: Path, weights: bool) -> bool:
    """Another program, or a download that broke off, may have left only some of the files."""
    needed = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "*processor_*")
    try:
        has_weights = not weights or bool(Checkpoint(folder).tensors)
        return has_weights and all(
            any(folder.glob(pattern)) for pattern in ("config.json", *needed)
        )
    except StartupError:
        return False
