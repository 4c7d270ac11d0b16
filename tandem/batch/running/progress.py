"""Tells a person how a job is going, on standard error."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from tandem.batch.errors import printable
from tandem.batch.store.resume import JobState
from tandem_core.errors import TandemError

_LINE_EVERY_S = 30.0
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
    """A bar on a terminal, and otherwise plain lines. Time left goes by this run's mean rate."""

    def __init__(self, plan: JobState, *, is_shown: bool) -> None:
        self._job, self._tally, self._is_shown = plan.job, plan.backlog.tally, is_shown
        self._rows, self._to_do = plan.backlog.rows_in_all, len(plan.backlog)
        self._done = 0.0  # Rows, of which a window is a part.
        self._failures = 0
        self._started_at = self._shown_at = time.monotonic()
        self._say(f"{self._to_do:,} of {self._rows:,} rows to do")
        self._bar = tqdm(
            total=self._rows,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            leave=False,
            disable=not (is_shown and sys.stderr.isatty()),
        )

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def advance(self, rows: float) -> None:
        self._done += rows

    def mention(self, error: TandemError) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_SHOWN:
            self._say(f"Failed: {error}")

    def show(self) -> None:
        if time.monotonic() - self._shown_at < (_LINE_EVERY_S if self._bar.disable else 0.2):
            return
        self._shown_at = time.monotonic()
        if self._bar.disable:
            self._say(self._status())
        else:
            self._bar.n = self._rows_done
            self._bar.set_description_str(self._status())

    def close(self) -> None:
        self._bar.close()
        tally, job = self._tally, self._job
        self._say(self._status(is_last=True))
        self._say(f"Captions in {job.results_file}: {tally.captioned:,}")
        if tally.answers:
            means = (f"{n} {tally.timings[key] / tally.answers:.2f}" for n, key in _STAGES.items())
            self._say(f"Seconds for each caption: {', '.join(means)}")
            self._say(f"Tokens: {tally.prompt_tokens:,} read, {tally.completion_tokens:,} written")
        for label, count in (
            (f"Rows skipped, as done in {job.skip_done}", tally.skipped),
            ("Captions cut short by --max-tokens", tally.cut_short),
            (f"Failures in {job.errors_file}, for --retry-failed", tally.failed),
        ):
            if count:
                self._say(f"{label}: {count:,}")

    @property
    def _rows_done(self) -> int:
        return self._rows - self._to_do + int(self._done + 1e-6)

    def _status(self, *, is_last: bool = False) -> str:
        elapsed_s = self.elapsed_s
        left_s = self._done and max(0, self._to_do - self._done) * elapsed_s / self._done
        left = f"{_spelled(left_s)} left" if self._done else "time left not yet known"
        return (
            f"{self._rows_done:,}/{self._rows:,} rows, {self._tally.failed:,} failed, "
            f"{60 * self._tally.answers / elapsed_s:,.1f} captions/min, "
            f"{f'in {_spelled(elapsed_s)}' if is_last else left}"
        )

    def _say(self, line: str) -> None:
        if self._is_shown:
            with suppress(OSError):  # A closed terminal or a full log is no reason to stop.
                tqdm.write(printable(line), sys.stderr)


def _spelled(seconds: float) -> str:
    days, rest = divmod(seconds, 86400)
    return f"{days:.0f}d " * bool(days) + tqdm.format_interval(rest)
