"""Saves a job's settings beside its output, so that it cannot be resumed with other ones."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.inputs.columns import normalize
from tandem.batch.job import Job
from tandem.batch.store.append_only_file import write_atomically

FORMAT_VERSION = 1
# The salt changes no caption, and the model is saved as its fingerprint.
_OPTIONS_NOT_SAVED = ("model", "cache_salt")


@dataclass(frozen=True, slots=True)
class SavedSettings:
    settings: dict[str, Any]
    media_root: str
    relative_media_root: str  # Relative to the output's folder.
    model: str
    fingerprint: str
    input_layout: str | None  # None if the first release began the job.
    input: str | None = None  # An export reads it for the thumbnails of files that are inside it.

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            stored = json.loads(path.read_bytes())
            check_version(stored["version"], path)
            stored["settings"] = dict(stored["settings"])  # Raises if it is not an object.
            stored = {"input_layout": None, "input": None} | stored
            return cls(**{field.name: stored[field.name] for field in fields(cls)})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise BatchError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError) as error:
            raise BatchError(
                f"{path} is not a job's settings ({error!r}). Fix it, or choose another --output."
            ) from error

    def write(self, path: Path) -> None:
        write_atomically(path, [exact_json.as_line({"version": FORMAT_VERSION, **asdict(self)})])

    def changes(self, settings: dict[str, Any], job: Job) -> list[str]:
        changes = []
        for name in self.settings | settings:
            old, new = self.settings.get(name), settings.get(name)
            if old != new and name != "alert_threshold":  # Lines hold only probabilities.
                flag = "--" + name.replace("_", "-")
                changes.append(f"{flag} was {_shown(old)} and is now {_shown(new)}")
        try:
            is_same_root = self.media_root == job.root_name or (
                isinstance(job.root, Path) and job.root.samefile(str(self.media_root))
            )
        except (OSError, ValueError):  # The saved root is gone. It may have moved with the output.
            is_same_root = self.relative_media_root == job.relative_root
        if not is_same_root:
            changes.append(
                f"--media-root was {self.media_root} and is now {job.root_name} (if the "
                f"files are the same, edit media_root in {job.settings_file})"
            )
        return changes


def settings_of(job: Job, column: str) -> dict[str, Any]:
    """Every setting that changes the captions, or changes which rows get one."""
    prompt_name = normalize(job.prompt_name)
    settings = {
        "prompt": job.prompt,
        "prompt_template": job.prompt_template,
        "ask": dict(job.ask) or None,
        "alert": dict(job.alert) or None,
        "alert_threshold": job.alert_threshold if job.alert else None,
        "options_from_columns": job.options_from_columns or None,
        "system": job.system,
        "column": normalize(column),
        "prompt_column": None if prompt_name == "prompt" else prompt_name,
        "caption_column": job.caption_name,
        "window": job.window,
        "overlap": job.overlap or None,
        "skip_still": job.skip_still or None,
        "shard": f"{job.shard[0]}/{job.shard[1]}" if job.shard else None,
        "skip_done": job.skip_done.name if job.skip_done else None,
        **{name: value for name, value in job.options.items() if name not in _OPTIONS_NOT_SAVED},
    }
    if settings.get("detail") == "auto":  # The same as not giving it.
        del settings["detail"]
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return dict(json.loads(json.dumps(given)))  # To compare equal with what is read back.
    except TypeError as error:
        raise BatchError(f"The options must be plain JSON values: {error}.") from error


def changed_settings_error(changes: list[str], job: Job) -> BatchError:
    remedy = "Go back to those, or choose another --output"
    if any(change.startswith("--shard") for change in changes):
        remedy += ", with {shard} in its name"
    return BatchError(
        f"{job.results_file} was begun with other settings: {'; '.join(changes)}. {remedy}."
    )


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise BatchError(
            f"{path} is in version {version} of the format, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade Tandem."
        )


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
