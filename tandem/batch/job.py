"""A job's arguments, their validation, and the paths that follow from them."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from os.path import realpath, relpath
from pathlib import Path

from tandem.batch.errors import BatchError
from tandem.batch.files.locations import Location
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url
from tandem.batch.inputs.formats.streams import STDIN
from tandem.batch.inputs.patterns import folder_of
from tandem.batch.questions import alerts
from tandem.batch.questions.answers import ADDED_COLUMNS
from tandem.batch.questions.asking import Questions
from tandem.client.inputs import Options

MAX_TOKENS = 512
CONCURRENCY = 64
TIMEOUT_S = 600
OUTAGE_TIMEOUT_S = 3600
SHARD_PLACEHOLDER = "{shard}"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The fields are `run_batch`'s arguments."""

    source: Location
    output: Path
    prompt: str | None
    prompt_template: str | None
    ask: Mapping[str, str]
    alert: Mapping[str, str] = field(default_factory=dict)
    alert_threshold: float = alerts.THRESHOLD
    options_from_columns: bool
    system: str | None
    column: str | None
    prompt_column: str | None
    media_root: Location | None
    caption_column: str | None
    window: float | None
    overlap: float
    skip_still: bool = False
    shard: tuple[int, int] | None
    limit: int | None
    min_age: float | None
    concurrency: int
    timeout: float
    outage_timeout: float
    store_outage_timeout: float
    prefetch_gb: float
    retry_failed: bool
    skip_done: Path | None
    options: Options

    def __post_init__(self) -> None:
        if message := self._invalid_argument():
            raise BatchError(message)
        _ = self.questions  # It raises if they are invalid.

    @cached_property
    def questions(self) -> Questions:
        return Questions(
            prompt=self.prompt,
            prompt_template=self.prompt_template,
            ask=self.ask,
            alert=self.alert,
            system=self.system,
            caption_name=self.caption_name,
            options=self.options,
            options_from_columns=self.options_from_columns,
        )

    @property
    def results_file(self) -> Path:
        index, count = self.shard or (0, 1)
        return Path(str(self.output).replace(SHARD_PLACEHOLDER, f"{index}-of-{count}"))

    @property
    def errors_file(self) -> Path:
        return self.results_file.with_suffix(".errors.jsonl")

    @property
    def replaced_file(self) -> Path:
        return self.results_file.with_suffix(".replaced.jsonl")

    @property
    def order_file(self) -> Path:
        return self.results_file.with_suffix(".order.tsv")

    @property
    def settings_file(self) -> Path:
        return self.results_file.with_suffix(".job.json")

    @cached_property
    def root(self) -> Location:
        """The folder that the rows' relative paths start from."""
        return self.media_root or folder_of(self.source)

    @property
    def root_name(self) -> str:
        """`root` as the settings file has it, which is without credentials."""
        return str(self.root.resolve()) if isinstance(self.root, Path) else str(self.root / ".")

    @property
    def relative_root(self) -> str:
        """The path from the output's folder to `root`."""
        if isinstance(self.root, Url):
            return self.root_name
        return relpath(realpath(self.root), realpath(self.results_file.parent))

    @property
    def input_name(self) -> str | None:
        """The path from `root` to the input, or its URL without credentials."""
        if isinstance(self.source, Url):
            return str(self.source)
        if self.source == STDIN:
            return None
        # A file in Hugging Face's cache is a link, and its target has no suffix.
        path = str(Path(realpath(self.source.parent), self.source.name))
        return path if isinstance(self.root, Url) else relpath(path, realpath(self.root))

    @property
    def prompt_name(self) -> str:
        """The column that holds each row's prompt. It is empty if no column does."""
        return "prompt" if self.prompt_column is None else self.prompt_column

    @property
    def caption_name(self) -> str:
        return self.caption_column or "caption"

    def is_too_new(self, files: Iterable[Stat]) -> bool:
        # A time far in the future comes from a wrong clock, and must not hold the row for ever.
        return self.min_age is not None and any(
            file.modified_at is not None and abs(time.time() - file.modified_at) < self.min_age
            for file in files
        )

    def _invalid_argument(self) -> str | None:
        # With any other name, two jobs could have the same errors file or settings file.
        if self.output.suffix != ".jsonl" or self.output.name.endswith(".errors.jsonl"):
            return f"--output is {self.output}, and must end in .jsonl but not in .errors.jsonl."
        optional = ("window", "limit", "min_age")
        for name in (
            *optional,
            "alert_threshold",
            "overlap",
            "concurrency",
            "timeout",
            "outage_timeout",
            "prefetch_gb",
        ):
            value = getattr(self, name)
            if not (isinstance(value, Real) or (name in optional and value is None)):
                return f"{name} must be a number, not {value!r}."
        if self.limit is not None and not (self.limit >= 1 and self.limit % 1 == 0):
            return f"--limit must be a whole number from 1, not {self.limit}."
        if not 0 < self.alert_threshold <= 1:
            return f"--alert-threshold must be above 0 and at most 1, not {self.alert_threshold}."
        if self.min_age is not None and not self.min_age >= 0:
            return f"--min-age must be 0 or more, not {self.min_age}."
        if self.window is None and self.overlap:
            return "--overlap needs --window."
        if self.window is None and self.skip_still:
            return "--skip-still needs --window."
        if self.skip_still and "skipped" in (self.caption_name, *self.ask):
            return "An answer cannot have the name 'skipped', which is for --skip-still."
        if self.window is not None and not 0 <= self.overlap <= self.window - 0.001 < math.inf:
            return (
                f"--window ({self.window:g}) must be at least 0.001 more than --overlap "
                f"({self.overlap:g}), which must be 0 or more."
            )
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            return f"There is no shard {self.shard[0]}/{self.shard[1]}: I/N counts I from 0 to N-1."
        if not (self.concurrency >= 1 and self.timeout > 0 and self.outage_timeout >= 0):
            return "--concurrency and --timeout must be above 0, and --outage-timeout 0 or more."
        if not 0 < self.prefetch_gb < math.inf:
            return f"--prefetch-gb must be above 0, not {self.prefetch_gb}."
        if self.caption_column in (*ADDED_COLUMNS, "start_s", "end_s"):
            return f"--caption-column cannot be {self.caption_column!r}, which has another use."
        if (self.options.get("n") or 1) != 1 or self.options.keys() & {"logprobs", "top_logprobs"}:
            return "A job keeps one caption for each row, so it takes neither n nor logprobs."
        written = self.results_file, self.errors_file, self.order_file
        if isinstance(self.source, Path) and realpath(self.source) in map(realpath, written):
            return f"{self.source} is a file that this job writes. Choose another --output."
        if isinstance(self.media_root, Path) and not self.media_root.is_dir():
            return f"--media-root is {self.media_root}, which is not a folder."
        return None
