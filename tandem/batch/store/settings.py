"""The settings that a job's captions were made with, kept so that no others are mixed in."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.inputs.columns import plain
from tandem.batch.job import Job
from tandem.batch.store.append_only_file import writing
from tandem.client.results import ModelInfo

FORMAT_VERSION = 1
_WITHOUT_BEARING = ("model", "cache_salt")


@dataclass(frozen=True, slots=True)
class SavedSettings:
    settings: dict[str, Any]
    media_root: str
    relative_media_root: str  # From the results' folder.
    model: str
    fingerprint: str

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            stored = json.loads(path.read_bytes())
            check_version(stored["version"], path)
            return cls(dict(stored["settings"]), *(stored[name] for name in cls.__slots__[1:]))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise BatchError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError) as error:
            raise BatchError(
                f"{path} is not a job's settings ({error!r}). Mend it, or choose another --output."
            ) from error

    def write(self, path: Path) -> None:
        """All or nothing, and on the disk before any caption is."""
        draft = path.with_name(f"{path.name}.tmp")
        with writing(path):
            with draft.open("wb") as file:
                file.write(exact_json.as_line({"version": FORMAT_VERSION, **asdict(self)}))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def changes(self, settings: dict[str, Any], job: Job) -> list[str]:
        changes = [
            f"--{name.replace('_', '-')} was {_shown(old)} and is now {_shown(new)}"
            for name in self.settings | settings
            if (old := self.settings.get(name)) != (new := settings.get(name))
        ]
        if not self._has_root_of(job):
            changes.append(
                f"--media-root was {self.media_root} and is now {job.root.resolve()} (if the "
                f"files are the same, edit media_root in {job.settings_file})"
            )
        return changes

    def _has_root_of(self, job: Job) -> bool:
        try:
            return job.root.samefile(str(self.media_root))
        except (OSError, ValueError):  # It is gone, but may have moved along with the results.
            return self.relative_media_root == job.relative_root

    def model_changes(self, model: ModelInfo) -> list[str]:
        old, new = f"{self.model} ({self.fingerprint})", f"{model.name} ({model.fingerprint})"
        is_same = model.fingerprint == self.fingerprint
        return [] if is_same else [f"the model was {old} and is now {new}"]


def settings_of(job: Job, column: str) -> dict[str, Any]:
    """All that bears on the captions, or on which rows get one."""
    prompt_name = plain(job.prompt_name)
    settings = {
        "prompt": job.prompt,
        "system": job.system,
        "column": plain(column),
        "prompt_column": None if prompt_name == "prompt" else prompt_name,
        "caption_column": job.caption_name,
        "window": job.window,
        "overlap": job.overlap or None,
        "shard": job.shard and f"{job.shard[0]}/{job.shard[1]}",
        "skip_done": job.skip_done and job.skip_done.name,
        **{name: value for name, value in job.options.items() if name not in _WITHOUT_BEARING},
    }
    if settings.get("detail") == "auto":
        del settings["detail"]
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return dict(json.loads(json.dumps(given)))  # As they will be read back.
    except TypeError as error:
        raise BatchError(f"The options must be plain JSON values: {error}.") from error


def refuse_changes(changes: list[str], job: Job) -> None:
    if changes:
        is_sharing = any(change.startswith("--shard") for change in changes)
        raise BatchError(
            f"{job.results_file} was begun with other settings: {'; '.join(changes)}. Go back to "
            f"those, or choose another --output{', with {shard} in its name' * is_sharing}."
        )


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise BatchError(
            f"{path} is in version {version} of the format, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade Tandem."
        )


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
