"""`--dry-run`: checks that every file exists, and estimates the tokens from a sample of rows."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

from tandem.batch.errors import BatchStopped
from tandem.batch.files.types import LocalFile
from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window
from tandem.batch.job import Job
from tandem.batch.running.backoff import RETRYABLE_ERRORS
from tandem.batch.running.calls import find_windows, questions_of
from tandem.batch.running.preflight import check_server
from tandem.batch.running.still_windows import StillWindows
from tandem.batch.running.tasks import OpenRow, Task
from tandem.batch.still.reader import PictureReader
from tandem.batch.store.resume.file_checks import in_threads
from tandem.batch.store.resume.state import JobState, load_state
from tandem.batch.store.row_status import RowStatus
from tandem.client.synchronous import Client
from tandem_core.errors import ContextLengthExceeded, TandemError

_SAMPLED_ROWS = 64
_THREADS = 4

_Pending = tuple[Row, RowStatus]


class _Cost(NamedTuple):
    captions: int
    prompt_tokens: int
    max_generated: int
    still: int


def dry_run(
    job: Job, connection: AbstractContextManager[Client], echo: Callable[[str], None]
) -> bool:
    """Returns True if no row is expected to fail."""
    with load_state(job, is_new=not job.results_file.exists()) as state:
        to_do = len(state.pending)
        echo(f"{to_do:,} of {state.pending.total_rows:,} rows to do")
        sample: list[_Pending] = []
        found, faulty, rng = 0, 0, random.Random(0)
        for checked in in_threads(lambda pending: _check(state, pending), state.pending):
            if isinstance(checked, TandemError):
                faulty += 1
                echo(f"Would fail: {checked}")
            elif checked:
                found += 1
                # Reservoir sampling, so that the rows need not all be in memory.
                if found <= _SAMPLED_ROWS:
                    sample.append(checked)
                elif (index := rng.randrange(found)) < _SAMPLED_ROWS:
                    sample = [*sample[:index], *sample[index + 1 :], checked]
        echo(f"{found:,} have their file, and {faulty:,} are missing it or are faulty")
        if too_new := to_do - found - faulty:
            echo(f"{too_new:,} would be left for a later run, because of --min-age")
        if not sample:
            return not faulty
        with connection as client:
            state.settings_to_save(check_server(client, job))  # Raises if the model has changed.
            outcomes = list(_costs(client, state, sample))

    errors = [outcome for outcome in outcomes if isinstance(outcome, TandemError)]
    costs = [outcome for outcome in outcomes if isinstance(outcome, _Cost)]
    for failure in errors:
        echo(f"Would fail: {failure}")
    scale = found / len(sample)
    total = _Cost(
        *(round(scale * sum(each)) for each in zip(_Cost(0, 0, 0, 0), *costs, strict=True))
    )
    basis = "Measured on every row" if scale == 1 else f"Estimated from {len(sample)} rows"
    echo(
        f"{basis}: {total.captions:,} captions, {total.prompt_tokens:,} prompt tokens, and at most "
        f"{total.max_generated:,} generated"
    )
    if job.skip_still:
        echo(f"{total.still:,} more windows would be skipped as still")
    return not faulty and not errors


def _check(state: JobState, pending: _Pending) -> _Pending | TandemError | None:
    """Returns None if the row's file is too new."""
    row, _ = pending
    try:
        questions_of(state.job, row)
        stats = [state.storage.stat(ref) for ref in row.files]
    except TandemError as error:
        return error
    return None if state.job.is_too_new(stats) else pending


def _costs(
    client: Client, state: JobState, sample: Sequence[_Pending]
) -> Iterator[_Cost | TandemError]:
    """Asks for the files in the input's order, because some shards can only be read in order."""
    job, lease = state.job, state.storage.lease
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(sample), _THREADS):
            rows = [
                OpenRow(row, status, lease(row.files), questions=questions_of(job, row))
                for row, status in sample[start : start + _THREADS]
            ]
            yield from threads.map(lambda of: _cost(client, job, of), rows)


def _cost(client: Client, job: Job, of: OpenRow) -> _Cost | TandemError:
    try:
        files = of.lease.files()
        windows = find_windows(client, job, Task(of), files) if job.window else []
        tasks = missing = Task(of).split(windows) or [Task(of)]
        if job.skip_still and missing[0].window:
            tasks = _not_still(job, windows, missing, files[of.video])
        if not tasks:
            return _Cost(0, 0, 0, len(missing))
        # The last window may be short. The others are equal, so only one of them is measured.
        tokens = _prompt_tokens(client, job, tasks[-1], files)
        if len(tasks) > 1:
            middle = tasks[len(tasks) // 2 - 1]
            tokens += (len(tasks) - 1) * _prompt_tokens(client, job, middle, files)
        limits = sum(question.options.get("max_tokens") or 0 for question in of.questions)
        return _Cost(len(tasks), tokens, len(tasks) * limits, len(missing) - len(tasks))
    except RETRYABLE_ERRORS as error:
        raise BatchStopped(str(error)) from error
    except TandemError as error:
        return error
    finally:
        of.lease.release()


def _not_still(job: Job, windows: list[Window], tasks: list[Task], file: LocalFile) -> list[Task]:
    """Returns the tasks that a run would send, if none of them failed."""
    still, sent = StillWindows(windows, tasks, tasks[0].of.status), []
    with PictureReader(1, job.timeout) as reader:
        ready = still.next_look()
        while ready:
            task = ready.pop(0)
            if task.needs_look and task.window:
                ready += still.on_look(task, still.look(reader, file, task.window))
            elif task.held_alerts is None:
                sent.append(task)
                ready += still.on_line(task)
    return sent


def _prompt_tokens(client: Client, job: Job, task: Task, files: Sequence[LocalFile]) -> int:
    total, media = 0, task.media(files)
    for question in task.of.questions:
        max_tokens = question.options.get("max_tokens") or 1
        counted = client.tokenize(question.prompt, *media, timeout=job.timeout, **question.options)
        if counted.count + max_tokens > counted.max_model_len:
            raise ContextLengthExceeded(
                f"{files[0].name}: The prompt has {counted.count} tokens and --max-tokens is "
                f"{max_tokens}, but the context holds {counted.max_model_len}."
            )
        total += counted.count
    return total
