"""`--dry-run`: checks that every file exists, and estimates the tokens from a sample of rows."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from tandem.batch.errors import BatchStopped
from tandem.batch.job import Job
from tandem.batch.running.backoff import RETRYABLE_ERRORS
from tandem.batch.running.calls import find_windows
from tandem.batch.running.preflight import check_server
from tandem.batch.store.pending_rows import Task
from tandem.batch.store.resume import load_state
from tandem.client.synchronous import Client
from tandem_core.errors import ContextLengthExceeded, TandemError

_SAMPLED_ROWS = 64
_THREADS = 4


def dry_run(
    job: Job, connection: AbstractContextManager[Client], echo: Callable[[str], None]
) -> bool:
    """Returns True if no row is expected to fail."""
    with load_state(job, is_new=not job.results_file.exists()) as state:
        to_do, root = len(state.pending), job.root
        echo(f"{to_do:,} of {state.pending.total_rows:,} rows to do")
        sample: list[tuple[Task, Path]] = []
        found, rng = 0, random.Random(0)
        for task in state.pending:
            try:
                file = task.row.file(root)
            except TandemError as error:
                echo(f"Would fail: {error}")
                continue
            found += 1
            # Reservoir sampling, so that the rows need not all be in memory.
            if found <= _SAMPLED_ROWS:
                sample.append((task, file))
            elif (index := rng.randrange(found)) < _SAMPLED_ROWS:
                sample[index] = task, file
        echo(f"{found:,} have their file, and {to_do - found:,} are missing it or are faulty")
        if not sample:
            return to_do == 0
        with connection as client:
            state.settings_to_save(check_server(client, job))  # Raises if the model has changed.
            with ThreadPoolExecutor(_THREADS) as threads:
                outcomes = list(threads.map(lambda pair: _cost(client, job, *pair), sample))

    errors = [outcome for outcome in outcomes if isinstance(outcome, TandemError)]
    costs = [outcome for outcome in outcomes if not isinstance(outcome, TandemError)]
    for failure in errors:
        echo(f"Would fail: {failure}")
    scale = found / len(sample)
    captions = round(scale * sum(count for count, _ in costs))
    tokens = round(scale * sum(count for _, count in costs))
    basis = "Measured on every row" if scale == 1 else f"Estimated from {len(sample)} rows"
    max_generated = captions * (job.options.get("max_tokens") or 0)
    echo(
        f"{basis}: {captions:,} captions, {tokens:,} prompt tokens, and at most "
        f"{max_generated:,} generated"
    )
    return found == to_do and not errors


def _cost(client: Client, job: Job, task: Task, file: Path) -> tuple[int, int] | TandemError:
    """Returns the row's number of captions, and their prompt tokens in all."""
    try:
        windows = find_windows(client, job, task.row, file) if job.window else []
        tasks = task.split(windows) or [task]
        # The last window may be short. The others are equal, so only one of them is measured.
        tokens = _prompt_tokens(client, job, tasks[-1], file)
        if len(tasks) > 1:
            middle = tasks[len(tasks) // 2 - 1]
            tokens += (len(tasks) - 1) * _prompt_tokens(client, job, middle, file)
        return len(tasks), tokens
    except RETRYABLE_ERRORS as error:
        raise BatchStopped(str(error)) from error
    except TandemError as error:
        return error


def _prompt_tokens(client: Client, job: Job, task: Task, file: Path) -> int:
    messages, max_tokens = job.messages(task.row.prompt), job.options.get("max_tokens") or 1
    counted = client.tokenize(messages, task.media(file), timeout=job.timeout, **job.options)
    if counted.count + max_tokens > counted.max_model_len:
        raise ContextLengthExceeded(
            f"{file}: The prompt has {counted.count} tokens and --max-tokens is {max_tokens}, but "
            f"the context holds {counted.max_model_len}."
        )
    return counted.count
