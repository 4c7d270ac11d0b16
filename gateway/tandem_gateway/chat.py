"""One request from end to end, the same for both fronts: plan, assemble, check, generate."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from tandem_core import contract
from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import ContractViolation, EmbeddingGone, ModelNotFound
from tandem_core.template import ChatTemplate
from tandem_core.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse
from tandem_core.v1.encoder_pb2 import Plan
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import Timings
from tandem_gateway import budget
from tandem_gateway.answer import Answer
from tandem_gateway.offer import OfferedMedia, offer_media
from tandem_gateway.prompt import PromptBuilder, check_messages, token_ids_of
from tandem_gateway.sampling import SamplingDefaults
from tandem_gateway.tiers import ReadSource, Tiers

_PLANS_WITHOUT_PROGRESS = 3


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

    async def complete(
        self, completion: pb.Completion, ask_client: ReadSource | None = None
    ) -> AsyncGenerator[pb.ChatResponse, None]:
        """Yields Started, deltas and Finished. Closing it at any point frees all that it holds."""
        arrived_at, request_id = time.perf_counter(), uuid.uuid4().hex
        self._check(completion)
        request = GenerateRequest(
            request_id=request_id, sampling=self._sampling.complete(completion)
        )
        media = await offer_media(completion, self._media_defaults, request_id, ask_client)
        request.namespace = media.offer.namespace
        limit = (await self._tiers.describe_decoder()).max_model_len
        media.offer.max_model_len = limit
        budget.refuse_hopeless_text(completion.messages, self._tokenizer.longest_token, limit)

        async with AsyncExitStack() as stack:
            lease = await stack.enter_async_context(AsyncExitStack())
            planning_at = time.perf_counter()
            plan = await lease.enter_async_context(
                self._tiers.lease(media.offer, media.read_source)
            )
            timings = Timings(plan_s=time.perf_counter() - planning_at if plan.layouts else 0)
            reports = [_report(layout) for layout in plan.layouts]
            usage = await self._assemble(request, completion, plan, reports, limit)

            answer = Answer(self._tokenizer, completion)
            responses = self._generate(request, media, plan, lease)
            async for response in await stack.enter_async_context(aclosing(responses)):
                if not answer.token_ids:
                    timings.MergeFrom(response.timings)
                    timings.first_token_s = time.perf_counter() - arrived_at
                    usage.cached_tokens = response.cached_tokens
                    started = pb.Started(request_id=request_id, model=self.name, media=reports)
                    if completion.return_token_ids:
                        started.prompt_token_ids.extend(token_ids_of(request.prompt))
                    yield pb.ChatResponse(started=started)
                yield pb.ChatResponse(delta=answer.extend(response))
                if answer.finish_reason:
                    break

        usage.completion_tokens = len(answer.token_ids)
        timings.total_s = time.perf_counter() - arrived_at
        timings.decode_s = timings.total_s - timings.first_token_s
        finished = pb.Finished(finish_reason=answer.finish_reason, usage=usage, timings=timings)
        yield pb.ChatResponse(finished=finished)

    def _check(self, completion: pb.Completion) -> None:
        if completion.model not in ("", self.name):
            raise ModelNotFound(
                f"The model {completion.model!r} is not served here, only {self.name!r}.",
                param="model",
            )
        check_messages(completion.messages)

    async def _assemble(
        self,
        request: GenerateRequest,
        completion: pb.Completion,
        plan: Plan,
        reports: list[MediaReport],
        limit: int,
    ) -> pb.Usage:
        """Puts the prompt and max_tokens in `request`, if they fit."""
        prompt = await asyncio.to_thread(self._prompts.build, completion.messages, plan.layouts)
        text_tokens = sum(len(segment.tokens.token_ids) for segment in prompt)
        media_tokens = [report.tokens for report in reports]
        room = budget.answer_room(text_tokens, media_tokens, request.sampling, limit)
        request.sampling.max_tokens = room
        request.prompt.extend(prompt)
        return pb.Usage(
            prompt_tokens=text_tokens + sum(media_tokens),
            image_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_IMAGE),
            video_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_VIDEO),
        )

    async def _generate(
        self, request: GenerateRequest, media: OfferedMedia, plan: Plan, lease: AsyncExitStack
    ) -> AsyncGenerator[GenerateResponse, None]:
        """One unbroken stream, even if the decoder needs more rows after the lease has closed."""
        layouts, fruitless_plans = list(plan.layouts), 0
        while True:
            request.encoder.CopyFrom(plan.encoder)
            try:
                async with aclosing(self._tiers.generate(request)) as responses:
                    async for response in responses:
                        await lease.aclose()
                        request.resume_token_ids.extend(token.token_id for token in response.tokens)
                        fruitless_plans = 0
                        yield response
                return
            except EmbeddingGone:
                fruitless_plans += 1
                if fruitless_plans == _PLANS_WITHOUT_PROGRESS:
                    raise
            await lease.aclose()
            plan = await lease.enter_async_context(
                self._tiers.lease(media.offer, media.read_source)
            )
            if list(plan.layouts) != layouts:
                raise ContractViolation("Planned a second time, the media has another layout.")


def _report(layout: Layout) -> MediaReport:
    return MediaReport(
        kind=layout.kind,
        tokens=contract.rows_of(contract.spans_of(layout)),
        width=layout.width,
        height=layout.height,
        timestamps_s=layout.timestamps_s,
    )
