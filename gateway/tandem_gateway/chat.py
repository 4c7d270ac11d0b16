"""One request from end to end, the same for both fronts."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.reasoning import Phase
from tandem_core.runtime.deadlines import NEVER, Deadline
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_gateway.admission import AdmissionController
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.crash_isolation import Quarantine
from tandem_gateway.dispatch.generate_call import Generation
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.inputs import context_length
from tandem_gateway.inputs.processor import Prepared, Preparer
from tandem_gateway.inputs.prompt import token_ids_of
from tandem_gateway.media.items import ReadSource
from tandem_gateway.outputs.choices import interleaved
from tandem_gateway.outputs.processor import Answer
from tandem_gateway.telemetry import request_record


class Chat:
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        tiers: ReplicaPools,
        admission: AdmissionController,
        media_defaults: pb.Completion,
    ) -> None:
        self.name = name
        self._tiers = tiers
        self._admission = admission
        self._preparer = Preparer(checkpoint, name, tiers, media_defaults)
        self._quarantine = Quarantine()

    def describe(self) -> pb.DescribeModelResponse:
        """Raises unless every tier can serve."""
        described = self._tiers.describe()
        described.name = self.name
        return described

    async def tokenize(
        self, completion: pb.Completion, ask_client: ReadSource, deadline: Deadline = NEVER
    ) -> pb.Tokenized:
        record = self._received(completion)
        with record.span.child("prepare"):
            prepared = await self._preparer.prepare(completion, ask_client, deadline, record)
        with prepared.lease as lease:
            lease.offer.is_admitted = True  # It adds nothing to the tower's queue.
            await lease.open()
        with record.span.child("assemble"):
            token_ids = list(token_ids_of(await prepared.prompt()))
        record.usage.prompt_tokens = len(token_ids)
        record.note_success()
        return pb.Tokenized(
            token_ids=token_ids,
            max_model_len=prepared.journey.model.max_model_len,
            media=prepared.reports,
        )

    async def complete(
        self, completion: pb.Completion, ask_client: ReadSource, deadline: Deadline = NEVER
    ) -> AsyncGenerator[pb.ChatResponse, None]:
        """Yields Started, deltas and Finished. Closing it at any point frees all that it holds."""
        record = self._received(completion)
        if not completion.HasField("resume"):
            self._tiers.check_room()
        with record.span.child("prepare"):
            prepared = await self._preparer.prepare(completion, ask_client, deadline, record)
        with self._admission.admitting_choices(completion.n), prepared.lease as lease:
            planning_at = time.perf_counter()
            lease.offer.is_admitted = completion.HasField("resume")
            await lease.open()
            record.timings.plan_s = time.perf_counter() - planning_at if lease.plan.layouts else 0
            with record.span.child("assemble"):
                request, record.usage = await prepared.assemble()
            record.note_sampling(request.sampling, completion.n or 1)
            context_length.check_resumption(completion.resume, request.sampling)
            answers = self._answers_to(completion, request)
            answering = _Answering(prepared, request, answers)
            with self._quarantine.guarding(request):
                async with aclosing(answering.deltas()) as deltas:
                    first = await anext(deltas, None)
                    yield pb.ChatResponse(started=answering.started(self.name))
                    if first:
                        yield pb.ChatResponse(delta=first)
                    async for delta in deltas:
                        yield pb.ChatResponse(delta=delta)
        yield pb.ChatResponse(finished=answering.finished())

    def _received(self, completion: pb.Completion) -> request_record.RequestRecord:
        record = request_record.current.get()
        record.note_received(self.name, completion)
        return record

    def _answers_to(self, completion: pb.Completion, request: GenerateRequest) -> list[Answer]:
        tokenizer, reasoning = self._preparer.tokenizer, self._preparer.reasoning
        phase = Phase.ANSWERING
        if reasoning:
            phase = reasoning.phase_after_prompt(list(token_ids_of(request.prompt)))
        choices = range(completion.n or 1)
        return [Answer(tokenizer, completion, choice, reasoning, phase) for choice in choices]


class _Answering:
    """A request's n answers while they are generated."""

    def __init__(self, prepared: Prepared, request: GenerateRequest, answers: list[Answer]) -> None:
        self._prepared = prepared
        self._request = request
        self._answers = answers
        self._record = prepared.journey.record
        self._usage, self._timings = self._record.usage, self._record.timings
        self._usage.completion_tokens = sum(len(answer.token_ids) for answer in answers)
        self._conversation = routing.conversation_key(prepared.completion, prepared.lease.offer)

    def started(self, model_name: str) -> pb.Started:
        started = pb.Started(
            request_id=self._request.request_id,
            model=model_name,
            fingerprint=self._request.fingerprint,
            seed=self._request.sampling.seed,
            media=self._prepared.reports,
        )
        if self._prepared.completion.return_token_ids:
            started.prompt_token_ids.extend(token_ids_of(self._request.prompt))
        return started

    def deltas(self) -> AsyncGenerator[pb.Delta, None]:
        """The others begin once the first has put the prompt in the prefix cache."""
        unfinished = [answer for answer in self._answers if not answer.finish_reason]
        return interleaved([self._deltas_of(each, each is unfinished[0]) for each in unfinished])

    def finished(self) -> pb.Finished:
        self._usage.reasoning_tokens = sum(answer.reasoning_tokens for answer in self._answers)
        self._record.note_success(answer.finish_reason for answer in self._answers)
        reason = self._answers[0].finish_reason
        return pb.Finished(finish_reason=reason, usage=self._usage, timings=self._timings)

    async def _deltas_of(self, answer: Answer, is_first: bool) -> AsyncGenerator[pb.Delta, None]:
        prepared = self._prepared
        request = GenerateRequest(
            choice=answer.choice,
            resume_token_ids=answer.token_ids,
            is_admitted=prepared.completion.HasField("resume") or not is_first,
        )
        request.MergeFrom(self._request)
        lease = prepared.lease if is_first else prepared.lease.closed_copy()
        generation = Generation(prepared.journey, request, lease, self._conversation)
        last_at = 0.0
        async with aclosing(generation.responses()) as responses:
            async for response in responses:
                if not self._timings.first_token_s:
                    self._record.note_first_token(response)
                delta = answer.extend(response)
                last_at = self._record.note_delta(delta, last_at)
                yield delta
                if answer.finish_reason:
                    return
