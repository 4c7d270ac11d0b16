"""Prints a job's progress and its final summary to standard error."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from tandem.batch.errors import printable
from tandem.batch.store.resume.state import JobState
from tandem_core.errors import TandemError

_LINE_INTERVAL_S = 30.0
_BAR_INTERVAL_S = 0.2
_FAILURES_SHOWN = 5
_STAGES = {
    "upload and plan": "plan_s",
    "frames": "media_decode_s",
    "tower": "tower_s",
    "queue": "queue_s",
    "prefill": "prefill_s",
    "decode": "decode_s",
    "in all": "total_s",
}


class Progress:
    """Shows a progress bar on a terminal. Elsewhere it prints a line at intervals."""

    def __init__(self, state: JobState, *, is_shown: bool) -> None:
        self._job, self._stats, self._is_shown = state.job, state.pending.stats, is_shown
        self._total_rows, self._pending_rows = state.pending.total_rows, len(state.pending)
        self.done_this_run = 0.0  # In rows. A window counts as a fraction of its row.
        self._captioned_before = self._stats.captioned
        self._failures = 0
        self._started_at = self._shown_at = time.monotonic()
        self._print(f"{self._pending_rows:,} of {self._total_rows:,} rows to do")
        if self._total_rows == self._job.limit:
            self._print("Any later rows are left out, because of --limit")
        self._bar = tqdm(
            total=self._total_rows,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            leave=False,
            disable=not (is_shown and sys.stderr.isatty()),
        )

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def print_failure(self, error: TandemError) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_SHOWN:
            self._print(f"Failed: {error}")

    def show(self) -> None:
        interval_s = _LINE_INTERVAL_S if self._bar.disable else _BAR_INTERVAL_S
        if time.monotonic() - self._shown_at < interval_s:
            return
        self._shown_at = time.monotonic()
        status = f"{self._counts()}, {self._time_left()}"
        if self._bar.disable:
            self._print(status)
        else:
            self._bar.n = self._rows_done
            self._bar.set_description_str(status)

    def close(self) -> None:
        self._bar.close()
        stats, job = self._stats, self._job
        self._print(f"{self._counts()}, in {_format_duration(self.elapsed_s)}")
        self._print(f"Captions in {job.results_file}: {stats.captioned:,}")
        if new_captions := stats.captioned - self._captioned_before:
            means = [
                f"{label} {stats.timings.get(key, 0) / new_captions:.2f}"
                for label, key in _STAGES.items()
            ]
            self._print(f"Seconds for each caption: {', '.join(means)}")
            read, written = stats.prompt_tokens, stats.completion_tokens
            self._print(f"Tokens: {read:,} read, {written:,} written")
        for label, count in (
            ("Windows skipped as still", stats.still),
            (f"Rows skipped, as done in {job.skip_done}", stats.skipped),
            ("Rows left for the next run, as their files are still being written", stats.deferred),
            (f"Rows whose file has changed, with old lines in {job.replaced_file}", stats.changed),
            ("Captions cut short by --max-tokens", stats.cut_short),
            ("Captions with warnings about their media", stats.warned),
            (f"Failures in {job.errors_file}, for --retry-failed", stats.failed),
        ):
            if count:
                self._print(f"{label}: {count:,}")

    @property
    def _rows_done(self) -> int:
        whole_rows = int(self.done_this_run + 1e-6)  # Fractions can sum to just under a row.
        return self._total_rows - self._pending_rows + whole_rows

    def _counts(self) -> str:
        per_minute = 60 * (self._stats.captioned - self._captioned_before) / self.elapsed_s
        rows = f"{self._rows_done:,}/{self._total_rows:,}"
        return f"{rows} rows, {self._stats.failed:,} failed, {per_minute:,.1f} captions/min"

    def _time_left(self) -> str:
        if not self.done_this_run:
            return "time left not yet known"
        rows_left = max(0, self._pending_rows - self.done_this_run)
        return f"{_format_duration(rows_left * self.elapsed_s / self.done_this_run)} left"

    def _print(self, line: str) -> None:
        if self._is_shown:
            with suppress(OSError):  # A closed terminal or a full log must not stop the job.
                tqdm.write(printable(line), sys.stderr)


def _format_duration(seconds: float) -> str:
    days, rest = divmod(seconds, 86400)
    return f"{days:.0f}d {tqdm.format_interval(rest)}" if days else tqdm.format_interval(rest)
