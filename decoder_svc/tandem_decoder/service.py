"""The Decoder service."""

import time
from typing import Any

from grpc.aio import ServicerContext

from tandem_core import contract, rpc
from tandem_core.errors import Overloaded, TandemError
from tandem_core.v1 import decoder_pb2 as pb
from tandem_core.v1.replica_pb2 import Replica
from tandem_core.v1.sampling_pb2 import Timings
from tandem_decoder.admission import CheckedRequest, EmbeddingBudget, RequestCheck
from tandem_decoder.engine import Engine, Job, NeedsRows, Produced
from tandem_decoder.fetcher import Fetcher
from tandem_decoder.grammar import Grammars

MAX_OPEN_REQUESTS = 1024


class DecoderService:
    def __init__(
        self,
        replica: Replica,
        check: RequestCheck,
        budget: EmbeddingBudget,
        fetcher: Fetcher,
        grammars: Grammars,
        engine: Engine,
    ) -> None:
        self._replica = replica
        self._check = check
        self._budget = budget
        self._fetcher = fetcher
        self._grammars = grammars
        self._engine = engine
        self._open_requests = 0

    async def DescribeDecoder(self, request: object, context: object) -> pb.DescribeDecoderResponse:
        scheduler = self._engine.scheduler
        return pb.DescribeDecoderResponse(
            replica=self._replica,
            max_model_len=self._check.max_model_len,
            total_blocks=scheduler.pool.size,
            used_blocks=len(scheduler.pool.holders),
            open_requests=self._open_requests,
            reserved_embedding_bytes=self._budget.reserved,
            preemptions=scheduler.preemptions,
            generated_tokens=self._engine.generated_tokens,
        )

    async def Generate(
        self, request: pb.GenerateRequest, context: ServicerContext[Any, pb.GenerateResponse]
    ) -> None:
        arrived_at = time.perf_counter()
        async with rpc.reporting_errors(context):
            if self._open_requests >= MAX_OPEN_REQUESTS:
                raise Overloaded(
                    f"The decoder is full, with {MAX_OPEN_REQUESTS} requests.", retry_after_s=1
                )
            checked = self._check(request)
            grammar = None
            if schema := request.sampling.json_schema:
                grammar = await self._grammars.compile(schema, request.resume_token_ids)
            job = Job(request, checked.prompt, grammar)
            self._open_requests += 1
            try:
                size = sum(map(contract.bytes_of, checked.shapes.values()))
                async with self._budget.reserve(size):
                    await self._stream(request, checked, job, context, arrived_at)
            finally:
                self._open_requests -= 1
                self._engine.cancel(job)

    async def _stream(
        self,
        request: pb.GenerateRequest,
        checked: CheckedRequest,
        job: Job,
        context: ServicerContext[Any, pb.GenerateResponse],
        arrived_at: float,
    ) -> None:
        timings, is_first = Timings(), True
        self._engine.submit(job)
        while True:
            response, interruption = await _gather_tokens(job)
            if response.tokens:
                if is_first and job.first_step_at:
                    timings.queue_s = job.first_step_at - arrived_at - timings.fetch_s
                    timings.prefill_s = time.perf_counter() - job.first_step_at
                    response.timings.CopyFrom(timings)
                    response.cached_tokens, is_first = job.cached_tokens, False
                await context.write(response)
            if response.finish_reason:
                return
            if isinstance(interruption, TandemError):
                raise interruption
            if interruption:
                started_at = time.perf_counter()
                shapes = {handle: checked.shapes[handle] for handle in interruption.handles}
                rows, summary = await self._fetcher.fetch(request, shapes)
                if job.first_step_at is None:
                    timings.fetch_s += time.perf_counter() - started_at
                    timings.media_decode_s += summary.media_decode_s
                    timings.tower_s += summary.tower_s
                job.rows.update(rows)
                self._engine.submit(job)


async def _gather_tokens(job: Job) -> tuple[pb.GenerateResponse, NeedsRows | TandemError | None]:
    """Waits for the engine, then takes all that it has produced, and whatever stopped it."""
    response = pb.GenerateResponse()
    event = await job.events.get()
    while isinstance(event, Produced):
        response.tokens.append(event.token)
        response.finish_reason = event.finish_reason
        if job.events.empty():
            return response, None
        event = job.events.get_nowait()
    return response, event
