"""The callable class. It gives each batch to a job's runner."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from tandem.batch.errors import BatchError, printable
from tandem.batch.files import locations
from tandem.batch.files.storage import PREFETCH_GB, Storage
from tandem.batch.job import CONCURRENCY, MAX_TOKENS, OUTAGE_TIMEOUT_S, TIMEOUT_S, Job
from tandem.batch.running.circuit_breaker import CircuitBreaker
from tandem.batch.running.preflight import wait_for_server
from tandem.batch.running.runner import Runner
from tandem.batch.store.row_status import RowStatus
from tandem.client import mapping
from tandem.client.inputs import Options
from tandem.client.synchronous import Client
from tandem.client.target import DEFAULT_ADDRESS
from tandem.ray.results import Results
from tandem.ray.rows import RowReader
from tandem.ray.tables import table_of, with_results

log = logging.getLogger(__name__)


class Captioner:
    """Adds captions to a Ray data set. Give the class to `map_batches`.

    The arguments are those of `Client` and `run_batch`, and `concurrency` is for one worker. A
    batch may have any format. The result is an Arrow table with the same rows in the same order.
    A row that fails has its cause in the column `error`. Raises BatchStopped if an outage lasts
    for `outage_timeout` seconds, and another BatchError if no row could succeed.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        prompt: str | None = None,
        prompt_template: str | None = None,
        ask: Mapping[str, str] | None = None,
        alert: Mapping[str, str] | None = None,
        options_from_columns: bool = False,
        system: str | None = None,
        column: str | None = None,
        prompt_column: str | None = None,
        media_root: str | os.PathLike[str] | None = None,
        caption_column: str | None = None,
        concurrency: int = CONCURRENCY,
        timeout: float = TIMEOUT_S,
        outage_timeout: float = OUTAGE_TIMEOUT_S,
        prefetch_gb: float = PREFETCH_GB,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
        ssl_server_name: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Sends nothing, because Ray does not retry a worker that fails to start."""
        if "tools" in options:
            raise BatchError("A Captioner stores no tool calls. Use response_format.")
        self._job = Job(
            source=Path.cwd(),  # Relative paths start here. Ray has the input and the output.
            output=Path("unused.jsonl"),
            prompt=prompt,
            prompt_template=prompt_template,
            ask=ask or {},
            alert=alert or {},
            options_from_columns=options_from_columns,
            system=system,
            column=column,
            prompt_column=prompt_column,
            media_root=None if media_root is None else locations.absolute(media_root),
            caption_column=caption_column,
            window=None,
            overlap=0,
            shard=None,
            limit=None,
            min_age=None,
            concurrency=concurrency,
            timeout=timeout,
            outage_timeout=outage_timeout,
            store_outage_timeout=outage_timeout,
            prefetch_gb=prefetch_gb,
            retry_failed=False,
            skip_done=None,
            options=Options(max_tokens=MAX_TOKENS, temperature=0) | options,
        )
        mapping.check((), concurrency, options)
        self._client = Client(
            address, api_key=api_key, ssl_ca_certs=ssl_ca_certs, ssl_server_name=ssl_server_name
        )
        self._reader = RowReader(self._job)
        self._runner: Runner | None = None  # It remembers how many requests the pool can take.
        self._lock = threading.Lock()

    def __call__(self, batch: Any) -> pa.Table:
        table = table_of(batch)
        results = Results(self._client, self._job, len(table))
        if len(table):
            with self._lock:
                self._run(table, results)
        if errors := [row["error"]["message"] for row in results.rows if "error" in row]:
            first = printable(errors[0])
            log.warning("%d of %d rows have failed. The first: %s", len(errors), len(table), first)
        return with_results(table, self._reader.answer_names(table), self._job.alert, results.rows)

    def _run(self, table: pa.Table, results: Results) -> None:
        rows = [(row, RowStatus(str(at), [])) for at, row in enumerate(self._reader.rows(table))]
        self._runner = self._runner or self._start_runner()
        try:
            self._runner.run(rows, results)
        except BaseException:
            # Ray may call this worker again, and the failed batch's files must be gone by then.
            self._runner = None
            self._close_storage()
            raise

    def _start_runner(self) -> Runner:
        job = self._job
        model = wait_for_server(self._client, job)
        storage = Storage(job.root, prefetch_gb=job.prefetch_gb, outage_timeout=job.outage_timeout)
        self._close_storage = weakref.finalize(self, storage.close)
        # A worker's first rows may all be bad, and that must not end the job.
        breaker = CircuitBreaker(storage, None, has_captions=True)
        return Runner(job, self._client, model, storage, breaker)
