"""Counts a job's captions, failures and tokens, for the progress bar and the final report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tandem.batch.questions.answers import texts_of, warnings_of
from tandem.batch.store.row_status import Line
from tandem.client.results import Answer


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchReport:
    """The outcome of a job. It counts output lines (rows or windows) from all of its runs."""

    output: Path
    errors: Path
    captioned: int
    cut_short: int  # Captions that ended at max_tokens.
    warned: int = 0  # Captions whose media has warnings.
    still: int = 0  # Windows that `skip_still` gave a line with no caption.
    failed: int
    resumed: int  # Lines that earlier runs wrote.
    skipped: int  # Rows that were found in `skip_done`.
    # The fields below cover only this run.
    changed: int = 0  # Rows whose lines were replaced, because their file had changed.
    deferred: int = 0  # Rows left for the next run, because their file was still being written.
    prompt_tokens: int
    completion_tokens: int
    timings: Mapping[str, float]  # Seconds in each stage, summed over the captions.
    elapsed_s: float


@dataclass(slots=True)
class JobStats:
    """The running totals for a BatchReport."""

    captioned: int = 0
    cut_short: int = 0
    warned: int = 0
    still: int = 0
    failed: int = 0
    resumed: int = 0
    skipped: int = 0
    changed: int = 0
    deferred: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    timings: dict[str, float] = field(default_factory=dict)

    def add_earlier_lines(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.resumed += 1
            if line.is_error:
                self.failed += 1
            elif line.is_still:
                self.still += 1
            else:
                self.captioned += 1
                self.cut_short += line.is_cut_short
                self.warned += line.is_warned

    def add_answers(self, answers: Mapping[str, Answer]) -> None:
        """Counts one line."""
        self.captioned += 1
        self.cut_short += any(text.finish_reason == "length" for text in texts_of(answers).values())
        self.warned += bool(warnings_of(answers))
        for answer in answers.values():
            self.prompt_tokens += answer.usage.prompt_tokens
            self.completion_tokens += answer.usage.completion_tokens
            for stage, seconds in answer.timings.items():
                self.timings[stage] = self.timings.get(stage, 0.0) + seconds
