"""One request from end to end, the same for both fronts: plan, assemble, check, generate."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.checkpoint import Checkpoint, Json
from tandem_core.errors import InvalidRequest, ModelNotFound
from tandem_core.template import ChatTemplate
from tandem_core.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest, PromptSegment
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import Sampling, Timings
from tandem_gateway import budget
from tandem_gateway.answer import Answer
from tandem_gateway.choices import MAX_CHOICES, interleaved
from tandem_gateway.generation import Generation
from tandem_gateway.lease import Lease
from tandem_gateway.offer import ReadSource, offer_media
from tandem_gateway.prompt import PromptBuilder, check_messages, token_ids_of
from tandem_gateway.sampling import SamplingDefaults
from tandem_gateway.tiers import Tiers


@dataclass(frozen=True, slots=True)
class _Prepared:
    request_id: str
    sampling: Sampling
    template_variables: Json
    model: pb.DescribeModelResponse
    lease: Lease


class Chat:
    def __init__(
        self, checkpoint: Checkpoint, name: str, tiers: Tiers, media_defaults: pb.Completion
    ) -> None:
        self.name = name
        self._tiers = tiers
        self._media_defaults = media_defaults
        self._tokenizer = Tokenizer(checkpoint)
        self._prompts = PromptBuilder(ChatTemplate(checkpoint), self._tokenizer)
        self._sampling = SamplingDefaults(checkpoint, self._tokenizer.size)

    async def describe(self) -> pb.DescribeModelResponse:
        """Raises unless every tier can serve."""
        decoder = await self._tiers.check_ready()
        return pb.DescribeModelResponse(
            name=self.name,
            max_model_len=decoder.max_model_len,
            fingerprint=decoder.replica.fingerprint,
        )

    async def tokenize(
        self, completion: pb.Completion, ask_client: ReadSource | None = None
    ) -> pb.Tokenized:
        prepared = await self._prepare(completion, ask_client)
        with prepared.lease as lease:
            await lease.open()
        return pb.Tokenized(
            token_ids=token_ids_of(await self._prompt(completion, prepared)),
            max_model_len=prepared.model.max_model_len,
            media=map(_report, lease.plan.layouts),
        )

    async def complete(
        self, completion: pb.Completion, ask_client: ReadSource | None = None
    ) -> AsyncGenerator[pb.ChatResponse, None]:
        """Yields Started, deltas and Finished. Closing it at any point frees all that it holds."""
        arrived_at = time.perf_counter()
        prepared = await self._prepare(completion, ask_client)
        answers = [Answer(self._tokenizer, completion, n) for n in range(completion.n or 1)]
        with prepared.lease as lease:
            planning_at = time.perf_counter()
            await lease.open()
            timings = Timings(plan_s=time.perf_counter() - planning_at if lease.plan.layouts else 0)
            reports = [_report(layout) for layout in lease.plan.layouts]
            request, usage = await self._assemble(completion, prepared, reports)

            async def deltas(answer: Answer) -> AsyncGenerator[pb.Delta, None]:
                # The others begin once the first has put the prompt in the prefix cache.
                own = lease.closed_copy() if answer.choice else lease
                generation = Generation(self._tiers, request, answer.choice, own)
                async with aclosing(generation.responses()) as responses:
                    async for response in responses:
                        if not answers[0].token_ids:
                            timings.MergeFrom(response.timings)
                            timings.first_token_s = time.perf_counter() - arrived_at
                            usage.cached_tokens = response.cached_tokens
                        yield answer.extend(response)
                        if answer.finish_reason:
                            return

            async with aclosing(interleaved([deltas(answer) for answer in answers])) as all_deltas:
                first = await anext(all_deltas)
                started = pb.Started(
                    request_id=prepared.request_id,
                    model=self.name,
                    fingerprint=prepared.model.fingerprint,
                    media=reports,
                )
                if completion.return_token_ids:
                    started.prompt_token_ids.extend(token_ids_of(request.prompt))
                yield pb.ChatResponse(started=started)
                yield pb.ChatResponse(delta=first)
                async for delta in all_deltas:
                    yield pb.ChatResponse(delta=delta)

        usage.completion_tokens = sum(len(answer.token_ids) for answer in answers)
        timings.total_s = time.perf_counter() - arrived_at
        timings.decode_s = timings.total_s - timings.first_token_s
        finished = pb.Finished(finish_reason=answers[0].finish_reason, usage=usage, timings=timings)
        yield pb.ChatResponse(finished=finished)

    async def _prepare(self, completion: pb.Completion, ask_client: ReadSource | None) -> _Prepared:
        """Checks all that can be checked before any media is read."""
        if completion.model not in ("", self.name):
            raise ModelNotFound.instead_of(completion.model, self.name)
        if completion.HasField("n") and not 1 <= completion.n <= MAX_CHOICES:
            raise InvalidRequest(
                f"n must be from 1 to {MAX_CHOICES}, not {completion.n}.", param="n"
            )
        check_messages(completion.messages)
        sampling = self._sampling.complete(completion)
        variables = self._prompts.variables_of(completion.chat_template_kwargs)
        request_id = uuid.uuid4().hex
        media = await offer_media(completion, self._media_defaults, request_id, ask_client)
        decoder = await self._tiers.describe_decoder()
        model = pb.DescribeModelResponse(
            max_model_len=decoder.max_model_len, fingerprint=decoder.replica.fingerprint
        )
        media.offer.max_model_len = model.max_model_len
        budget.refuse_hopeless_text(completion, self._tokenizer.longest_token, model.max_model_len)
        return _Prepared(request_id, sampling, variables, model, Lease(self._tiers, media))

    async def _prompt(self, completion: pb.Completion, prepared: _Prepared) -> list[PromptSegment]:
        layouts, variables = prepared.lease.plan.layouts, prepared.template_variables
        return await asyncio.to_thread(self._prompts.build, completion.messages, layouts, variables)

    async def _assemble(
        self, completion: pb.Completion, prepared: _Prepared, reports: Sequence[MediaReport]
    ) -> tuple[GenerateRequest, pb.Usage]:
        """The decoder's request, if its prompt and its answer fit."""
        request = GenerateRequest(
            request_id=prepared.request_id,
            namespace=prepared.lease.namespace,
            prompt=await self._prompt(completion, prepared),
            sampling=prepared.sampling,
        )
        text_tokens = sum(len(segment.tokens.token_ids) for segment in request.prompt)
        media_tokens = [report.tokens for report in reports]
        request.sampling.max_tokens = budget.answer_room(
            text_tokens, media_tokens, request.sampling, prepared.model.max_model_len
        )
        return request, pb.Usage(
            prompt_tokens=text_tokens + sum(media_tokens),
            image_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_IMAGE),
            video_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_VIDEO),
        )


def _report(layout: Layout) -> MediaReport:
    return MediaReport(
        kind=layout.kind,
        tokens=contract.rows_of(contract.spans_of(layout)),
        width=layout.width,
        height=layout.height,
        timestamps_s=layout.timestamps_s,
        duration_s=layout.duration_s if layout.HasField("duration_s") else None,
    )
