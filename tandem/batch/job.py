"""A job's arguments, their validation, and the paths that follow from them."""

import math
from dataclasses import dataclass
from numbers import Real
from os.path import realpath, relpath
from pathlib import Path

from tandem.batch.errors import BatchError
from tandem.client.inputs import Message, Options

MAX_TOKENS = 512
CONCURRENCY = 64
TIMEOUT_S = 600
OUTAGE_TIMEOUT_S = 3600
SHARD_PLACEHOLDER = "{shard}"
# Each output line has the row's own columns, the caption, and some of these columns.
ADDED_COLUMNS = ("finish_reason", "usage", "timestamps_s", "timings", "error", "tandem")


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """The fields are `run_batch`'s arguments."""

    source: Path
    output: Path
    prompt: str | None
    system: str | None
    column: str | None
    prompt_column: str | None
    media_root: Path | None
    caption_column: str | None
    window: float | None
    overlap: float
    shard: tuple[int, int] | None
    concurrency: int
    timeout: float
    outage_timeout: float
    retry_failed: bool
    skip_done: Path | None
    options: Options

    def __post_init__(self) -> None:
        if message := self._invalid_argument():
            raise BatchError(message)

    @property
    def results_file(self) -> Path:
        index, count = self.shard or (0, 1)
        return Path(str(self.output).replace(SHARD_PLACEHOLDER, f"{index}-of-{count}"))

    @property
    def errors_file(self) -> Path:
        return self.results_file.with_suffix(".errors.jsonl")

    @property
    def settings_file(self) -> Path:
        return self.results_file.with_suffix(".job.json")

    @property
    def root(self) -> Path:
        """The folder that the rows' relative paths start from."""
        if self.media_root is not None:
            return self.media_root
        if self.source.is_dir():
            return self.source
        is_pipe = not self.source.is_file() or self.source.parent == Path("/dev")
        return Path() if is_pipe else self.source.parent

    @property
    def relative_root(self) -> str:
        """The path from the output's folder to `root`."""
        return relpath(realpath(self.root), realpath(self.results_file.parent))

    @property
    def prompt_name(self) -> str:
        """The column that holds each row's prompt. It is empty if no column does."""
        return "prompt" if self.prompt_column is None else self.prompt_column

    @property
    def caption_name(self) -> str:
        return self.caption_column or "caption"

    def messages(self, row_prompt: str | None) -> list[Message]:
        question = Message("user", row_prompt or self.prompt or "")
        return [question] if self.system is None else [Message("system", self.system), question]

    def _invalid_argument(self) -> str | None:
        # With any other name, two jobs could have the same errors file or settings file.
        if self.output.suffix != ".jsonl" or self.output.name.endswith(".errors.jsonl"):
            return f"--output is {self.output}, and must end in .jsonl but not in .errors.jsonl."
        for name in ("window", "overlap", "concurrency", "timeout", "outage_timeout"):
            value = getattr(self, name)
            if not (isinstance(value, Real) or (name == "window" and value is None)):
                return f"{name} must be a number, not {value!r}."
        if self.window is None and self.overlap:
            return "--overlap needs --window."
        if self.window is not None and not 0 <= self.overlap <= self.window - 0.001 < math.inf:
            return (
                f"--window ({self.window:g}) must be at least 0.001 more than --overlap "
                f"({self.overlap:g}), which must be 0 or more."
            )
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            return f"There is no shard {self.shard[0]}/{self.shard[1]}: I/N counts I from 0 to N-1."
        if not (self.concurrency >= 1 and self.timeout > 0 and self.outage_timeout >= 0):
            return "--concurrency and --timeout must be above 0, and --outage-timeout 0 or more."
        if self.caption_column in (*ADDED_COLUMNS, "start_s", "end_s"):
            return f"--caption-column cannot be {self.caption_column!r}, which has another use."
        if (self.options.get("n") or 1) != 1 or self.options.keys() & {"logprobs", "top_logprobs"}:
            return "A job keeps one caption for each row, so it takes neither n nor logprobs."
        if realpath(self.source) in (realpath(self.results_file), realpath(self.errors_file)):
            return f"{self.source} is a file that this job writes. Choose another --output."
        if self.media_root is not None and not self.media_root.is_dir():
            return f"--media-root is {self.media_root}, which is not a folder."
        return None
