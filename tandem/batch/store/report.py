"""What a job has come to."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tandem.batch.store.row_status import RowStatus
from tandem.client.results import Answer


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchReport:
    """Counts are of lines, which are rows or windows, and include those of earlier runs."""

    output: Path
    errors: Path
    captioned: int
    cut_short: int  # Of those captioned, the ones that max_tokens ended.
    failed: int
    resumed: int  # Of those captioned or failed, the ones that earlier runs did.
    skipped: int  # Found in `skip_done`.
    # The rest are of this run alone.
    prompt_tokens: int
    completion_tokens: int
    timings: Mapping[str, float]  # Seconds in each stage, summed over the captions.
    elapsed_s: float


@dataclass(slots=True)
class JobStats:
    captioned: int = 0
    cut_short: int = 0
    failed: int = 0
    resumed: int = 0
    skipped: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    answers: int = 0
    timings: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add_past(self, past: RowStatus) -> None:
        self.captioned += past.captioned
        self.cut_short += past.cut_short
        self.failed += past.failed
        self.resumed += past.captioned + past.failed

    def add_answer(self, answer: Answer) -> None:
        self.answers += 1
        self.captioned += 1
        self.cut_short += answer.finish_reason == "length"
        self.prompt_tokens += answer.usage.prompt_tokens
        self.completion_tokens += answer.usage.completion_tokens
        for stage, seconds in answer.timings.items():
            self.timings[stage] += seconds

    def report(self, output: Path, errors: Path, elapsed_s: float) -> BatchReport:
        return BatchReport(
            output=output,
            errors=errors,
            captioned=self.captioned,
            cut_short=self.cut_short,
            failed=self.failed,
            resumed=self.resumed,
            skipped=self.skipped,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            timings=dict(self.timings),
            elapsed_s=elapsed_s,
        )
