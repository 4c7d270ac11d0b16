"""Appends a watch's lines, and takes up those of earlier runs."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.store.append_only_file import AppendOnlyFile, writing
from tandem.batch.store.settings import (
    SavedSettings,
    changed_settings_error,
    check_version,
    settings_of,
)
from tandem.client.results import ModelInfo
from tandem.watch.job import Watch
from tandem.watch.sources.types import Finished, Position
from tandem.watch.store.alert_events import AlertEvents
from tandem.watch.store.lines import Line
from tandem.watch.store.state import Covered, State


class Output:
    def __init__(self, watch: Watch, stack: ExitStack) -> None:
        """Locks the results file, and checks the settings. No file changes until `begin`."""
        self._watch, self._stack = watch, stack
        self._job = job = watch.job
        self._paths = {"results": job.results_file, "errors": job.errors_file}
        self._files = {"results": stack.enter_context(closing(AppendOnlyFile(job.results_file)))}
        stack.callback(self._remove_if_refused)
        self._model: ModelInfo | None = None
        self.counts: Counter[str] = Counter()

        settings = settings_of(job, "")
        del settings["column"]  # Only a batch job has it.
        self._saved = saved = SavedSettings.read(job.settings_file)
        if any(map(_size, self._paths.values())) and (not saved or "column" in saved.settings):
            whose = "is a batch job's" if saved else f"has no {job.settings_file.name} beside it"
            raise BatchError(f"{job.results_file} {whose}. Choose another --output.")
        changes = saved.changes(settings, job) if saved else []
        has_lines = bool(_size(job.results_file))
        self._starts_anew = not has_lines and bool(changes or self._files["results"].is_new)
        # The model is saved with its first answer. Until then, any setting may change.
        model = (saved.model, saved.fingerprint) if saved and has_lines else ("", "")
        if changes and model[1]:
            raise changed_settings_error(changes, job)
        self._settings = SavedSettings(settings, job.root_name, job.relative_root, *model, None)

    def check_model(self, model: ModelInfo) -> None:
        saved, self._model = self._settings, model
        if saved.fingerprint not in ("", model.fingerprint):
            old, new = f"{saved.model} ({saved.fingerprint})", f"{model.name} ({model.fingerprint})"
            raise changed_settings_error([f"the model was {old} and is now {new}"], self._job)

    def begin(self) -> None:
        errors = self._stack.enter_context(closing(AppendOnlyFile(self._job.errors_file)))
        self._files["errors"] = errors
        self.state = self._stack.enter_context(closing(State(self._watch.state_file)))
        self.alerts = AlertEvents(self._watch, self.state)
        if self._starts_anew:
            errors.truncate(0)
        with self.state.transaction():
            # If the lines were edited, or the state was lost, all lines are read again.
            are_covered = not self._starts_anew and all(map(self._is_covered, self._paths))
            if not are_covered:
                self.state.forget_lines()
            for name in self._paths:
                self._take_up(name, tracks_alerts=are_covered)
            if self._starts_anew:
                self.alerts.end_at_stop()
            self.origin = self.state.origin()
        if self._settings != self._saved:
            self._settings.write(self._job.settings_file)

    def add(self, line: Line) -> None:
        kind = "failed" if "error" in line else line.get("skipped", "answered")
        if kind == "answered" and self._model and not self._settings.fingerprint:
            model = self._model
            self._settings = replace(
                self._settings, model=model.name, fingerprint=model.fingerprint
            )
            self._settings.write(self._job.settings_file)
        name, data = "errors" if kind == "failed" else "results", exact_json.as_line(line)
        self._files[name].append(data)
        self.counts[kind] += 1
        with self.state.transaction():
            self._advance(line)
            self.alerts.add(line)
            size = (self.state.covered(name) or Covered()).size + len(data)
            self.state.cover(name, Covered(size, len(data), zlib.crc32(data)))

    def finish(self, event: Finished) -> None:
        with self.state.transaction():
            self.state.advance(event.source, Position(event.end_s, True, event.version))
            if event.stream == event.source:  # In a folder, the next file may continue it.
                self.alerts.end(event.stream, "finished")

    def tick(self) -> None:
        with self.state.transaction():
            self.alerts.end_idle()
        for file in self._files.values():
            file.sync()

    def _advance(self, line: Line) -> None:
        is_last = "end_s" not in line  # The rest of its file could not be read.
        end_s = line["start_s" if is_last else "end_s"]
        version = line["tandem"].get("file", "")
        self.state.advance(line["source"], Position(float(end_s), is_last, version))

    def _is_covered(self, name: str) -> bool:
        if (covered := self.state.covered(name)) is None:
            return False
        with writing(self._paths[name]), self._paths[name].open("rb") as file:
            file.seek(covered.size - covered.last_size)
            return zlib.crc32(file.read(covered.last_size)) == covered.last_crc

    def _take_up(self, name: str, *, tracks_alerts: bool) -> None:
        path, covered = self._paths[name], self.state.covered(name) or Covered()
        for data in _lines_from(path, covered.size):
            try:
                if not data.isspace():
                    self._take_up_line(json.loads(data), path, tracks_alerts)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise BatchError(
                    f"The line at byte {covered.size} of {path} is damaged, or was not written by "
                    "tandem watch. Delete that line, or choose another --output."
                ) from None
            covered = Covered(covered.size + len(data), len(data), zlib.crc32(data))
        self._files[name].truncate(min(covered.size, _size(path)))
        self.state.cover(name, covered)

    def _take_up_line(self, line: Line, path: Path, tracks_alerts: bool) -> None:
        check_version(line["tandem"]["version"], path)
        self._advance(line)
        if tracks_alerts:
            self.alerts.add(line)
        elif "start_time" in line:
            started_at = datetime.fromisoformat(line["start_time"]).timestamp()
            self.state.origin(started_at - line["start_s"])

    def _remove_if_refused(self) -> None:
        if self._files["results"].is_new and "errors" not in self._files:
            self._job.results_file.unlink(missing_ok=True)


def _size(path: Path) -> int:
    with writing(path):
        return path.stat().st_size if path.exists() else 0


def _lines_from(path: Path, offset: int) -> Iterator[bytes]:
    """Leaves out a partial last line. After a power cut, that may be all zeros."""
    with writing(path), path.open("rb") as file:
        file.seek(offset)
        for data in file:
            if data.endswith(b"\n"):
                yield data
            elif _is_json(data):  # An editor has taken its line break.
                yield data + b"\n"


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True
