"""The Decoder gRPC service. `_generate` is one request, from start to end."""

import asyncio
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from grpc.aio import ServicerContext

from tandem_core import contract
from tandem_core.rpc.notices import Notices
from tandem_core.rpc.pool import Pool
from tandem_core.rpc.server import new_replica_info
from tandem_core.rpc.status import as_tandem_error, reporting_errors
from tandem_core.runtime.deadlines import Deadline
from tandem_core.runtime.fairness import current_owner
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import counting
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import decoder_pb2 as pb
from tandem_decoder.engine.crash_isolation import CrashIsolation
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.engine.stages import Stages
from tandem_decoder.sampling.grammar import Grammars
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.service import metrics
from tandem_decoder.service.admission import QueueLimits
from tandem_decoder.service.embedding_fetcher import EmbeddingFetcher
from tandem_decoder.service.embedding_memory import EmbeddingMemory
from tandem_decoder.service.receive_buffers import ReceiveBuffers
from tandem_decoder.service.streaming import stream_outputs
from tandem_decoder.service.token_streams import OutputQueue, TokenStreams
from tandem_decoder.service.validation import RequestValidator
from tandem_decoder.worker.limits import Limits
from tandem_decoder.worker.loading import Loader

Context = ServicerContext[Any, Any]


class DecoderService:
    def __init__(
        self, limits: Limits, loader: Loader, encoders: Pool, engine: Engine, health: Health
    ) -> None:
        weights, fingerprint = loader.weights, loader.weights.fingerprint()
        self.notices = Notices()
        self._replica = new_replica_info(weights.checkpoint, fingerprint)
        self._health = health
        self._engine = engine
        self._queued = QueueLimits(limits)
        self._validator = RequestValidator(
            loader.arch, weights.dtype_name, fingerprint, loader.needs.max_model_len
        )
        self._embedding_memory = EmbeddingMemory(limits.embedding_bytes)
        self._fetcher = EmbeddingFetcher(encoders, fingerprint, ReceiveBuffers(loader.device))
        self._grammars = Grammars(weights.checkpoint, loader.arch.vocabulary)
        self._crash_isolation = CrashIsolation(engine, self.notices)
        self._token_streams = TokenStreams()
        metrics.register(health, engine, self._embedding_memory)

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        caller = TraceSpan.of_caller(context.invocation_metadata())
        async with reporting_errors(context):
            with counting(metrics.ERRORS), Stages(caller) as stages:
                async with self._health.call():
                    await self._generate(message, context, stages)

    async def _generate(
        self, message: pb.GenerateRequest, context: Context, stages: Stages
    ) -> None:
        with ExitStack() as queued:
            # 1. Admit. The request counts as queued until its first token.
            queued.enter_context(self._queued.holding(message))
            deadline = Deadline.after(context.time_remaining())

            # 2. Validate.
            inputs = self._validator.validate(message)
            request = RequestState(inputs, stages)
            request.outputs = outputs = OutputQueue(self._token_streams, message)
            fetch = partial(self._fetcher.fetch, message, deadline, request)
            size = sum(map(contract.bytes_of, inputs.shapes.values()))
            # A resumed answer is older than its tenant's queue, though its call is new.
            arrived_at = -math.inf if inputs.resume_token_ids else request.arrived_at
            reserve = partial(self._embedding_memory.reserve, size, inputs.owner, arrived_at)
            current_owner.set(inputs.owner)

            async def compile_schema() -> None:
                if schema := inputs.sampling.json_schema:
                    source = message.grammar if message.HasField("grammar") else schema
                    request.grammar = await self._grammars.compile(
                        source, inputs.prompt.token_ids, inputs.resume_token_ids
                    )

            async def fetch_until_computed() -> None:
                """This repeats if the cached prefix is evicted before the request runs."""
                while handles := await request.handles_to_fetch.get():
                    await fetch(handles)
                    self._engine.submit(request)

            async def compute_prompt() -> None:
                while not request.has_ended:
                    # 3. Reserve memory for the embeddings, until they are in the KV cache.
                    async with reserve() as reservation:
                        async with reservation.until_revoked():
                            # 4. Submit to the engine, which looks in the prefix cache.
                            self._engine.submit(request)
                            # 5. Fetch the embeddings that the cache does not cover.
                            await fetch_until_computed()
                            return
                        await self._engine.withdraw(request)

            async def compute_prompt_alone() -> None:
                async with reserve():
                    isolating = self._crash_isolation.isolating
                    async with isolating(request, message.trial_tokens, fetch):
                        await compile_schema()
                        self._engine.submit(request)
                    await fetch_until_computed()

            async def run_in_engine() -> None:
                try:
                    if message.trial_tokens:
                        await compute_prompt_alone()
                    else:
                        await compile_schema()
                        await compute_prompt()
                    # A request that is preempted later may need its embeddings again.
                    while await request.handles_to_fetch.get():
                        await compute_prompt()
                except Exception as error:
                    request.outputs.put_nowait(as_tandem_error(error))
                finally:
                    self._engine.cancel(request)

            # 6. Stream the tokens. Steps 3 to 5 have their own task, so that a caller who stops
            # reading does not keep the memory of a finished request reserved.
            running = asyncio.create_task(run_in_engine())
            try:
                await stream_outputs(request, outputs, context, on_first_token=queued.close)
            finally:
                outputs.leave_stream()
                running.cancel()

    async def StreamTokens(self, message: pb.StreamTokensRequest, context: Context) -> None:
        async with reporting_errors(context):
            await self._token_streams.serve(message.stream_id, context)

    async def MatchPrefix(
        self, message: pb.MatchPrefixRequest, context: Context
    ) -> pb.MatchPrefixResponse:
        async with reporting_errors(context):
            inputs = self._validator.validate(message.request)
            sequence = Sequence(inputs.prompt, inputs.namespace, (), ())
            return pb.MatchPrefixResponse(
                cached_tokens=self._engine.scheduler.num_cached_tokens(sequence),
                open_requests=self._health.open_calls,
            )

    async def DescribeDecoder(self, message: object, context: object) -> pb.DescribeDecoderResponse:
        scheduler = self._engine.scheduler
        return pb.DescribeDecoderResponse(
            replica=self._replica,
            condition=self._health.condition,
            max_model_len=self._validator.max_model_len,
            total_blocks=scheduler.pool.size,
            used_blocks=len(scheduler.pool.ref_counts),
            open_requests=self._health.open_calls,
            queued_tokens=self._queued.tokens.used,
            reserved_embedding_bytes=self._embedding_memory.reserved,
            preemptions=scheduler.preemptions,
            generated_tokens=self._engine.generated_tokens,
            takes_grammars=True,
        )

    def describe_queues(self) -> str:
        """For the watchdog's report."""
        scheduler = self._engine.scheduler
        return (
            f"{self._health.open_calls} requests open, {self._queued.requests.used} before their "
            f"first token ({self._queued.tokens.used} tokens), {len(scheduler.waiting)} waiting, "
            f"{len(scheduler.running)} running, {len(scheduler.pool.ref_counts)} of "
            f"{scheduler.pool.size} blocks held, {self._embedding_memory.reserved} embedding bytes"
        )
