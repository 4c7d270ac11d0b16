"""Gives the engine what a job needs, and holds that for only as long as the engine has the job."""

import asyncio
import time
from collections.abc import Iterable

from tandem_core import contract
from tandem_core.rpc.status import as_tandem_error
from tandem_core.v1.decoder_pb2 import GenerateResponse
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.sampling.grammar import Grammars
from tandem_decoder.service.embedding_fetcher import EmbeddingFetcher
from tandem_decoder.service.embedding_memory import EmbeddingMemory


class RequestLifecycle:
    def __init__(
        self, budget: EmbeddingMemory, fetcher: EmbeddingFetcher, grammars: Grammars, engine: Engine
    ) -> None:
        self.budget = budget
        self._fetcher = fetcher
        self._grammars = grammars
        self._engine = engine
        self._trial = asyncio.Lock()

    async def keep(self, job: RequestState) -> None:
        try:
            async with self.budget.reserve(sum(map(contract.bytes_of, job.shapes.values()))):
                await (self._start_alone(job) if job.request.trial_tokens else self._start(job))
                while handles := await job.needs.get():
                    await self._fetch(job, handles)
                    self._engine.submit(job)
        except Exception as error:
            job.output.put_nowait(as_tandem_error(error))
        finally:
            self._engine.cancel(job)

    async def _start(self, job: RequestState) -> None:
        if schema := job.sampling.json_schema:
            prompt, answer = job.sequence.prompt.token_ids, job.request.resume_token_ids
            job.grammar = await self._grammars.compile(schema, prompt, answer)
        self._engine.submit(job)

    async def _start_alone(self, job: RequestState) -> None:
        """Everything else pauses for a trial, so it fetches first."""
        if job.shapes:
            await self._fetch(job, job.shapes)
        async with self._trial:
            self._engine.pause_for(job)
            await job.others_paused.wait()
            job.output.put_nowait(GenerateResponse(is_alone=True))
            await asyncio.sleep(contract.NOTICE_S)
            job.sequence.alone_until = len(job.sequence.token_ids) + job.request.trial_tokens
            await self._start(job)
            await job.trial_ended.wait()

    async def _fetch(self, job: RequestState, handles: Iterable[bytes]) -> None:
        started_at = time.perf_counter()
        shapes = {handle: job.shapes[handle] for handle in handles}
        job.stages.enter("fetch", {"tandem.embeddings": len(shapes)})
        rows, summary = await self._fetcher.fetch(
            job.request, shapes, job.deadline, job.stages.span
        )
        job.stages.enter("queue")
        job.encoder_peak = summary.peak
        if job.first_step_at is None:
            job.timings.fetch_s += time.perf_counter() - started_at
            job.timings.media_decode_s += summary.media_decode_s
            job.timings.tower_s += summary.tower_s
        job.rows.update(rows)
