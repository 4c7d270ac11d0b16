"""The arguments of `tandem watch`, their validation, and the paths that follow from them."""

import math
from dataclasses import dataclass, field
from itertools import permutations
from os.path import realpath
from pathlib import Path

import httpx

from tandem.batch.errors import BatchError
from tandem.batch.job import Job
from tandem.watch.sources.types import Source

_OWN_COLUMNS = (
    *("source", "start_time", "end_time", "skipped", "reason"),
    *("clip", "clip_start_s", "thumbnail"),
)


@dataclass(frozen=True, kw_only=True)
class Watch:
    job: Job  # The questions, the options and the output. Its own source is not used.
    sources: tuple[Source, ...]
    webhook: str | None = field(repr=False)  # It may have a secret.
    keep_clips: Path | None
    has_thumbnails: bool
    max_lag: float
    duration: float | None

    def __post_init__(self) -> None:
        if message := self._invalid_argument() or self._overlapping_sources():
            raise BatchError(message)

    @property
    def state_file(self) -> Path:
        return self.job.results_file.with_suffix(".state.db")

    @property
    def thumbnails(self) -> Path:
        return self.job.results_file.with_suffix(".thumbnails")

    @property
    def scratch(self) -> Path:
        """The next run finds it after a kill. It is hidden, so no watched folder lists it."""
        return self.job.results_file.with_name(f".{self.job.results_file.stem}.windows")

    def _invalid_argument(self) -> str | None:
        job = self.job
        if not job.questions.are_given:
            return "Give a question, with --prompt, --ask or --alert."
        for name in (job.caption_name, *job.ask):
            if name in _OWN_COLUMNS:
                return f"An answer cannot have the name {name!r}, which has another use."
        if not job.alert and (self.webhook or self.keep_clips):
            return f"--{'webhook' if self.webhook else 'keep-clips'} needs an --alert."
        if self.webhook and not _is_http_url(self.webhook):
            return "--webhook must be an http:// or https:// URL."
        if not 0 < self.max_lag < math.inf:
            return f"--max-lag must be above 0, not {self.max_lag}."
        return None

    def _overlapping_sources(self) -> str | None:
        for one, other in permutations(self.sources, 2):
            if one.name == other.name:
                return f"Two sources have the name {one.name}, so their lines would be mixed up."
            if one.kind != "url" and _is_in(one.location, other):
                return f"{one.name} is in {other.name}, so it would be read twice."
        for source in self.sources:
            if self.keep_clips and _is_in(self.keep_clips, source):
                return f"--keep-clips is in {source.name}, so its clips would be watched again."
        return None


def _is_in(path: str | Path, source: Source) -> bool:
    is_folder = source.kind == "folder"
    return is_folder and Path(realpath(path)).is_relative_to(realpath(source.location))


def _is_http_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, ValueError):
        return False
    return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 1 << 16
