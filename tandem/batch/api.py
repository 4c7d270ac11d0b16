"""Runs a job from start to end."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from tandem.batch.errors import BatchError
from tandem.batch.files import locations
from tandem.batch.files.storage import PREFETCH_GB
from tandem.batch.inputs.formats.streams import STDIN
from tandem.batch.job import CONCURRENCY, MAX_TOKENS, OUTAGE_TIMEOUT_S, TIMEOUT_S, Job
from tandem.batch.questions.alerts import THRESHOLD
from tandem.batch.running.circuit_breaker import MAX_CONSECUTIVE_FAILURES, CircuitBreaker
from tandem.batch.running.preflight import check_server
from tandem.batch.running.progress import Progress
from tandem.batch.running.recorder import JobRecorder
from tandem.batch.running.runner import Runner
from tandem.batch.store.output import OutputWriter
from tandem.batch.store.report import BatchReport
from tandem.batch.store.resume.state import load_state
from tandem.client.inputs import Options
from tandem.client.synchronous import Client


def run_batch(
    client: Client,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    prompt_template: str | None = None,
    ask: Mapping[str, str] | None = None,
    alert: Mapping[str, str] | None = None,
    alert_threshold: float = THRESHOLD,
    options_from_columns: bool = False,
    system: str | None = None,
    column: str | None = None,
    prompt_column: str | None = None,
    media_root: str | os.PathLike[str] | None = None,
    caption_column: str | None = None,
    window: float | None = None,
    overlap: float = 0,
    skip_still: bool = False,
    shard: tuple[int, int] | None = None,
    limit: int | None = None,
    min_age: float | None = None,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT_S,
    outage_timeout: float = OUTAGE_TIMEOUT_S,
    prefetch_gb: float = PREFETCH_GB,
    retry_failed: bool = False,
    skip_done: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> BatchReport:
    """Captions a folder, a manifest or a data set into `output`. Call it again to resume.

    The arguments are the flags of `tandem batch`, and `options` are those of `Client.ask`. By
    default, captions are greedy and have at most 512 tokens. A row that fails raises nothing, and
    is counted in the report. Raises BatchError if the job is refused, and its subclass
    BatchStopped if the job stops before its end.
    """
    if "tools" in options:
        raise BatchError("A batch job stores no tool calls. Use response_format, or Client.map.")
    job = Job(
        source=STDIN if source == "-" else locations.absolute(source),
        output=Path(output).absolute(),
        prompt=prompt,
        prompt_template=prompt_template,
        ask=ask or {},
        alert=alert or {},
        alert_threshold=alert_threshold,
        options_from_columns=options_from_columns,
        system=system,
        column=column,
        prompt_column=prompt_column,
        media_root=None if media_root is None else locations.absolute(media_root),
        caption_column=caption_column,
        window=window,
        overlap=overlap,
        skip_still=skip_still,
        shard=shard,
        limit=limit,
        min_age=min_age,
        concurrency=concurrency,
        timeout=timeout,
        outage_timeout=outage_timeout,
        store_outage_timeout=outage_timeout,
        prefetch_gb=prefetch_gb,
        retry_failed=retry_failed,
        skip_done=None if skip_done is None else Path(skip_done),
        options=Options(max_tokens=MAX_TOKENS, temperature=0) | options,
    )
    return run_job(job, nullcontext(client), is_shown=progress)


def run_job(job: Job, connection: AbstractContextManager[Client], *, is_shown: bool) -> BatchReport:
    """Checks the input before it connects, because connecting may load a model."""
    with closing(OutputWriter(job)) as output, load_state(job, is_new=output.is_new) as state:
        pending, storage = state.pending, state.storage
        if pending.known_file is None and len(pending) >= MAX_CONSECUTIVE_FAILURES:
            row, _ = next(iter(pending))
            example = storage.name(row.files[0] if row.files else row.path)
            raise BatchError(
                f"None of the files exists, such as {example}. Relative paths start "
                "from --media-root, which by default is the manifest's folder."
            )
        breaker = CircuitBreaker(storage, pending.known_file, has_captions=state.saved is not None)
        with connection as client:
            model = check_server(client, job)
            output.begin(state, state.settings_to_save(model))
            with closing(Progress(state, is_shown=is_shown)) as progress:
                recorder = JobRecorder(output, pending.stats, progress)
                Runner(job, client, model, storage, breaker).run(pending, recorder)
    totals: dict[str, Any] = asdict(pending.stats) | {"elapsed_s": progress.elapsed_s}
    return BatchReport(output=job.results_file, errors=job.errors_file, **totals)
