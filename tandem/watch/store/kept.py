"""Keeps what remains of a window's video: a thumbnail, and the clip if it raised an alert."""

import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from tandem.batch.questions.alerts import is_raised
from tandem.batch.still.reader import NoPicture, PictureReader
from tandem.batch.store.append_only_file import writing
from tandem.watch.job import Watch
from tandem.watch.sources.types import Window
from tandem.watch.store.lines import Line


def prepare_clip_folder(watch: Watch) -> None:
    """Raises now, and not at the first alert, if clips could not be kept."""
    if watch.keep_clips:
        with writing(watch.keep_clips):
            watch.keep_clips.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=watch.keep_clips).close()


def keep(watch: Watch, reader: PictureReader, window: Window, columns: Line) -> Line:
    """Returns the columns that name the files. It blocks."""
    kept: Line = {}
    if watch.has_thumbnails and window.time is not None:
        day = datetime.fromtimestamp(window.time).date()  # One folder would grow too large.
        path = watch.thumbnails / day.isoformat() / f"{_name(window)}.jpg"
        with suppress(NoPicture), writing(path):
            jpeg = reader.thumbnail(window.clip, (window.clip_start_s + window.clip_end_s) / 2)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg)
            kept["thumbnail"] = _relative(path, watch)
    alerts, threshold = columns.get("alerts", {}).values(), watch.job.alert_threshold
    if watch.keep_clips and any(is_raised(value, threshold) for value in alerts):
        path = watch.keep_clips / f"{_name(window)}{window.clip.suffix}"
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(window.clip, path)
        kept |= {"clip": _relative(path, watch), "clip_start_s": window.clip_start_s}
    return kept


def _name(window: Window) -> str:
    """Safe in a shell, in a URL and on any disk. The digest tells similar sources apart."""
    words = re.findall("[A-Za-z0-9]+", window.source)
    source = "-".join(words)[-40:].lstrip("-") or "source"
    digest = hashlib.sha256(os.fsencode(window.source)).hexdigest()[:8]
    start = f"{window.start_s:010.3f}s"
    if window.time is not None:
        start = f"{datetime.fromtimestamp(window.time):%Y%m%dT%H%M%S}_{start}"
    return f"{source}_{digest}_{start}"


def _relative(path: Path, watch: Watch) -> str:
    folder = watch.job.results_file.parent
    return os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
