"""Downloads the files that are needed from the Hugging Face hub, all from one commit."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from tandem_core.errors import StartupError
from tandem_core.model import weight_files
from tandem_core.model.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BESIDE_ADAPTER

# Each of these includes the ones before it.
Needs = Literal["configs", "adapter", "weights"]

_CONFIGS = ["*.json", "*.jinja"]
# A pattern's * also matches in subfolders, where a trainer leaves its earlier checkpoints.
_IN_SUBFOLDERS = [f"*/{pattern}" for pattern in _CONFIGS]
# A cached copy with tokenizer.json does not need these.
_VOCABULARIES = ["tokenizer.model", "merges.txt"]

log = logging.getLogger(__name__)


def folder_of(name: str, revision: str | None, needs: Needs) -> Path:
    """`name` is a folder or a repository. A cached revision is used, and is never updated."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision and revision != "main":
            raise StartupError(f"{name} is a folder, so it has no revision {revision}.")
        return path.resolve()
    if path.exists() or name.startswith((".", "/", "~")):
        raise StartupError(f"{name} is not a folder.")

    folder = _cached(name, revision, _CONFIGS, _IN_SUBFOLDERS)
    if folder and needs != "configs" and (folder / ADAPTER_CONFIG).exists():
        # Only the cached list of the repository's files can show that one of these is missing.
        folder = _cached(name, revision, list(BESIDE_ADAPTER), [])
    if not (folder and _is_complete(folder, needs)):
        log.info("Downloading %s", name)
        partial = _cached(name, revision, _CONFIGS, ["*"])
        try:
            folder = _download(name, partial.name if partial else revision or None, needs)
        except StartupError:
            raise
        except Exception as error:  # huggingface_hub also raises the errors of its HTTP library.
            raise StartupError(
                f"{name} is not a folder, and downloading it from the Hugging Face hub failed: "
                f"{error}"
            ) from error
    log.info("Using revision %s of %s", folder.name, name)
    return folder


def _cached(name: str, revision: str | None, wanted: list[str], ignored: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = snapshot_download(
            name,
            revision=revision or None,
            allow_patterns=wanted,
            ignore_patterns=ignored,
            local_files_only=True,
        )
        return Path(folder)
    return None


def _download(name: str, revision: str | None, needs: Needs) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(revision: str | None, files: Sequence[str] = ()) -> Path:
        with _progress_bars() as bars:
            folder = snapshot_download(
                name,
                revision=revision,
                allow_patterns=[*_CONFIGS, *_VOCABULARIES, *files],
                ignore_patterns=_IN_SUBFOLDERS,
                tqdm_class=bars,
            )
        return Path(folder)

    folder = fetch(revision)
    commit = folder.name  # A branch could move between two calls.
    if needs != "configs" and (folder / ADAPTER_CONFIG).exists():
        for file in ADAPTER_WEIGHTS:
            if (fetch(commit, [file, *BESIDE_ADAPTER]) / file).exists():
                break
    if needs == "weights" and (folder / "config.json").exists():
        for files in weight_files.candidates(folder):
            fetch(commit, files)
            if any((folder / file).exists() for file in files):
                break
    return folder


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


def _is_complete(folder: Path, needs: Needs) -> bool:
    """Another program or an interrupted download may have cached only some of the files."""

    def has(*patterns: str) -> bool:
        return all(any(folder.glob(pattern)) for pattern in patterns)

    if has(ADAPTER_CONFIG):
        if needs != "configs" and not weight_files.adapter_files(folder):
            return False
        if needs == "adapter" or not has("config.json"):
            return True
    has_tokenizer = (
        has("tokenizer.json") or has("tokenizer.model") or has("vocab.json", "merges.txt")
    )
    configs = "config.json", "tokenizer_config.json", "generation_config.json", "*processor_*"
    if not (has_tokenizer and has(*configs)):
        return False
    files = weight_files.model_files(folder)
    return needs != "weights" or (bool(files) and all(file.exists() for file in files))
