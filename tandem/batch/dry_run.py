"""What a job would meet and cost. Every file is looked for, and a sample of them is measured."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from tandem.batch.errors import BatchStopped
from tandem.batch.job import Job
from tandem.batch.running.backoff import RETRYABLE_ERRORS, first_contact
from tandem.batch.running.calls import Task, find_windows
from tandem.batch.store.resume import planned
from tandem.client.synchronous import Client
from tandem_core.errors import ContextLengthExceeded, TandemError

_SAMPLED_ROWS = 64
_THREADS = 4


def dry_run(
    job: Job, connection: AbstractContextManager[Client], say: Callable[[str], None]
) -> bool:
    """Returns whether all looks well."""
    with planned(job, is_new=not job.results_file.exists()) as plan:
        to_do, root = len(plan.backlog), job.root
        say(f"{to_do:,} of {plan.backlog.rows_in_all:,} rows to do")
        sample: list[tuple[Task, Path]] = []
        found, draws = 0, random.Random(0)
        for row, past in plan.backlog:
            try:
                entry = Task(row, past), row.file(root)
            except TandemError as error:
                say(f"Would fail: {error}")
                continue
            found += 1
            if found <= _SAMPLED_ROWS:
                sample.append(entry)
            elif (place := draws.randrange(found)) < _SAMPLED_ROWS:
                sample[place] = entry
        say(f"{found:,} have their file, and {to_do - found:,} are missing it or are faulty")
        if not sample:
            return not to_do
        with connection as client:
            plan.recorded_with(first_contact(client, job))
            with ThreadPoolExecutor(_THREADS) as threads:
                outcomes = list(threads.map(partial(_cost_or_error, client, job), sample))

    costs = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
    for outcome in outcomes:
        if isinstance(outcome, TandemError):
            say(f"Would fail: {outcome}")
    scale = found / len(sample)
    captions, tokens = (round(scale * sum(cost[part] for cost in costs)) for part in (0, 1))
    basis = "Measured on every row" if scale == 1 else f"Estimated from {len(sample)} rows"
    most_written = captions * (job.options.get("max_tokens") or 0)
    say(
        f"{basis}: {captions:,} captions, {tokens:,} prompt tokens, and at most "
        f"{most_written:,} generated"
    )
    return found == to_do and len(costs) == len(sample)


def _cost_or_error(
    client: Client, job: Job, entry: tuple[Task, Path]
) -> tuple[int, int] | TandemError:
    try:
        return _cost(client, job, *entry)
    except RETRYABLE_ERRORS as error:
        raise BatchStopped(str(error)) from error
    except TandemError as error:
        return error


def _cost(client: Client, job: Job, task: Task, file: Path) -> tuple[int, int]:
    """Captions and prompt tokens. One window stands for all but the last, which may be short."""
    windows = find_windows(client, job, task.row, file) if job.window else []
    left = [Task(task.row, task.past, w) for w in windows if not task.past.has(w.index)] or [task]
    tokens = _prompt_tokens(client, job, left[-1], file)
    if len(left) > 1:
        tokens += (len(left) - 1) * _prompt_tokens(client, job, left[len(left) // 2 - 1], file)
    return len(left), tokens


def _prompt_tokens(client: Client, job: Job, task: Task, file: Path) -> int:
    messages, max_tokens = job.messages(task.row.prompt), job.options.get("max_tokens") or 1
    counted = client.tokenize(messages, task.media(file), timeout=job.timeout, **job.options)
    if counted.count + max_tokens > counted.max_model_len:
        raise ContextLengthExceeded(
            f"{file}: The prompt has {counted.count} tokens and --max-tokens is {max_tokens}, but "
            f"the context holds {counted.max_model_len}."
        )
    return counted.count
