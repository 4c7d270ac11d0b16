"""The Decoder service."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from grpc.aio import ServicerContext

from tandem_compute import usage
from tandem_core import contract
from tandem_core.errors import TandemError
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.deadlines import Deadline
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import counting
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import decoder_pb2 as pb
from tandem_core.v1.replica_pb2 import Replica as ReplicaInfo
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.engine.stages import Stages
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.service import metrics
from tandem_decoder.service.lifecycle import RequestLifecycle
from tandem_decoder.service.validation import RequestCheck


@dataclass(frozen=True, slots=True)
class Queue:
    """The requests that have no first token yet, counted both ways."""

    requests: AdmissionLimit
    tokens: AdmissionLimit


class DecoderService:
    def __init__(
        self,
        replica: ReplicaInfo,
        health: Health,
        check: RequestCheck,
        queue: Queue,
        keeper: RequestLifecycle,
        engine: Engine,
    ) -> None:
        self._replica = replica
        self._health = health
        self._check = check
        self._queue = queue
        self._keeper = keeper
        self._engine = engine

    def queues(self) -> str:
        scheduler = self._engine.scheduler
        return (
            f"{self._health.open_calls} requests open, {self._queue.requests.used} before their "
            f"first token ({self._queue.tokens.used} tokens), {len(scheduler.waiting)} waiting, "
            f"{len(scheduler.running)} running, {len(scheduler.pool.holders)} of "
            f"{scheduler.pool.size} blocks held, {self._keeper.budget.reserved} embedding bytes"
        )

    async def DescribeDecoder(self, request: object, context: object) -> pb.DescribeDecoderResponse:
        scheduler = self._engine.scheduler
        return pb.DescribeDecoderResponse(
            replica=self._replica,
            condition=self._health.condition,
            max_model_len=self._check.max_model_len,
            total_blocks=scheduler.pool.size,
            used_blocks=len(scheduler.pool.holders),
            open_requests=self._health.open_calls,
            queued_tokens=self._queue.tokens.used,
            reserved_embedding_bytes=self._keeper.budget.reserved,
            preemptions=scheduler.preemptions,
            generated_tokens=self._engine.generated_tokens,
        )

    async def MatchPrefix(
        self, question: pb.MatchPrefixRequest, context: ServicerContext[Any, Any]
    ) -> pb.MatchPrefixResponse:
        async with reporting_errors(context):
            checked = self._check(question.request)
            sequence = Sequence(checked.prompt, checked.namespace, (), ())
            return pb.MatchPrefixResponse(
                cached_tokens=self._engine.scheduler.cached_tokens(sequence),
                open_requests=self._health.open_calls,
            )

    async def Generate(
        self, request: pb.GenerateRequest, context: ServicerContext[Any, pb.GenerateResponse]
    ) -> None:
        caller = TraceSpan.of_caller(context.invocation_metadata())
        async with reporting_errors(context):
            with counting(metrics.ERRORS), Stages(caller) as stages:
                await self._generate(request, context, stages)

    async def _generate(
        self,
        request: pb.GenerateRequest,
        context: ServicerContext[Any, pb.GenerateResponse],
        stages: Stages,
    ) -> None:
        async with self._health.call():
            with ExitStack() as queued:
                for admission, cost in (
                    (self._queue.requests, 1),
                    (self._queue.tokens, contract.length_of(request.prompt)),
                ):
                    queued.enter_context(admission.holding(cost, is_admitted=request.is_admitted))
                deadline = Deadline.after(context.time_remaining())
                job = RequestState(request, self._check(request), deadline, stages)
                # Apart from the writing, so that a caller who stops reading holds nothing but text.
                keeping = asyncio.create_task(self._keeper.keep(job))
                try:
                    await _stream(job, context, queued)
                finally:
                    keeping.cancel()


async def _stream(
    job: RequestState, context: ServicerContext[Any, pb.GenerateResponse], queued: ExitStack
) -> None:
    is_first = True
    while True:
        response, failure = await _gather(job)
        if response.tokens and is_first and job.first_step_at:
            queued.close()
            job.timings.queue_s = job.first_step_at - job.arrived_at - job.timings.fetch_s
            job.timings.prefill_s = time.perf_counter() - job.first_step_at
            response.timings.CopyFrom(job.timings)
            response.cached_tokens, is_first = job.cached_tokens, False
            metrics.count_prompt(len(job.sequence.prompt), job.cached_tokens)
        if response.HasField("timings") or response.finish_reason:
            response.encoder_peak.CopyFrom(job.encoder_peak)
            response.decoder_peak.CopyFrom(usage.peak_memory())
        if response.tokens or response.is_alone:
            await context.write(response)
        if failure:
            raise failure
        if response.finish_reason:
            return


async def _gather(job: RequestState) -> tuple[pb.GenerateResponse, TandemError | None]:
    """Waits for the engine, then takes all that it has produced, and whatever stopped it."""
    response = pb.GenerateResponse()
    event = await job.output.get()
    while isinstance(event, pb.GenerateResponse):
        response.MergeFrom(event)
        response.is_alone = event.is_alone
        if job.output.empty():
            return response, None
        event = job.output.get_nowait()
    return response, event
