"""From a Completion to what the tiers are asked: check, plan, assemble."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import InvalidRequest, ModelNotFound, Unavailable
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.reasoning import Reasoning
from tandem_core.model.template import ChatTemplate
from tandem_core.model.tokenizer import Tokenizer
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest, PromptSegment
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO, MediaReport
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.dispatch.encode_call import Lease
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.dispatch.retry import RequestContext
from tandem_gateway.inputs import context_length
from tandem_gateway.inputs.prompt import PromptBuilder, check_messages
from tandem_gateway.inputs.sampling_params import SamplingDefaults
from tandem_gateway.media.items import ReadSource, offer_media
from tandem_gateway.outputs.choices import MAX_CHOICES
from tandem_gateway.telemetry.request_record import RequestRecord

_ASSEMBLY_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True)
class Prepared:
    """A checked request. Its reports and its prompt are there once its lease has been opened."""

    completion: pb.Completion
    sampling: Sampling
    template_variables: Json
    prompts: PromptBuilder
    journey: RequestContext
    lease: Lease

    @property
    def reports(self) -> list[MediaReport]:
        return [_report(layout) for layout in self.lease.plan.layouts]

    async def prompt(self) -> list[PromptSegment]:
        layouts = self.lease.plan.layouts
        return await _built(self.prompts, self.completion, layouts, self.template_variables)

    async def assemble(self) -> tuple[GenerateRequest, pb.Usage]:
        """The decoder's request, if its prompt and its answer fit."""
        model, reports = self.journey.model, self.reports
        request = GenerateRequest(
            request_id=self.lease.offer.request_id,
            namespace=self.lease.offer.namespace,
            fingerprint=model.fingerprint,
            prompt=await self.prompt(),
            sampling=self.sampling,
        )
        text_tokens = sum(len(segment.tokens.token_ids) for segment in request.prompt)
        media_tokens = [report.tokens for report in reports]
        request.sampling.max_tokens = context_length.answer_room(
            text_tokens, media_tokens, request.sampling, model.max_model_len
        )
        return request, pb.Usage(
            prompt_tokens=text_tokens + sum(media_tokens),
            image_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_IMAGE),
            video_tokens=sum(r.tokens for r in reports if r.kind == MEDIA_KIND_VIDEO),
        )


class Preparer:
    def __init__(
        self, checkpoint: Checkpoint, name: str, tiers: ReplicaPools, media_defaults: pb.Completion
    ) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.reasoning = Reasoning.of(checkpoint, self.tokenizer)
        self._name = name
        self._tiers = tiers
        self._media_defaults = media_defaults
        self._prompts = PromptBuilder(ChatTemplate(checkpoint), self.tokenizer)
        self._sampling = SamplingDefaults(checkpoint, self.tokenizer)

    async def prepare(
        self,
        completion: pb.Completion,
        ask_client: ReadSource,
        deadline: Deadline,
        record: RequestRecord,
    ) -> Prepared:
        """Checks all that can be checked before any media is read."""
        self._check(completion)
        sampling = self._sampling.complete(completion)
        variables = self._prompts.variables_of(completion.chat_template_kwargs)
        media = await offer_media(completion, self._media_defaults, record.id, ask_client)
        model = await self._tiers.model(deadline)
        if completion.HasField("resume") and completion.resume.fingerprint != model.fingerprint:
            raise Unavailable(
                f"The answer was begun by the model {completion.resume.fingerprint}, and this "
                f"gateway serves {model.fingerprint}. Ask again from the start."
            )
        media.offer.max_model_len = model.max_model_len
        context_length.refuse_hopeless_text(
            completion, self.tokenizer.longest_token, model.max_model_len
        )
        if any(item.kind != MEDIA_KIND_IMAGE for item in media.offer.items):
            blanks = [Layout()] * len(media.offer.items)
            text = await _built(self._prompts, completion, blanks, variables)
            media.offer.text_tokens = contract.length_of(text)
            media.offer.answer_tokens = sampling.max_tokens or sampling.min_tokens
        journey = RequestContext(self._tiers, model, deadline, record)
        lease = Lease(journey, media)
        return Prepared(completion, sampling, variables, self._prompts, journey, lease)

    def _check(self, completion: pb.Completion) -> None:
        if completion.model not in ("", self._name):
            raise ModelNotFound.instead_of(completion.model, self._name)
        choices = completion.n if completion.HasField("n") else 1
        if not 1 <= choices <= MAX_CHOICES:
            raise InvalidRequest(f"n must be from 1 to {MAX_CHOICES}, not {choices}.", param="n")
        check_messages(completion.messages)
        if completion.HasField("resume") and len(completion.resume.answers) != choices:
            raise InvalidRequest(
                f"resume has {len(completion.resume.answers)} answers, and n is {choices}.",
                param="resume",
            )
        for received in completion.resume.answers:
            contract.check_token_ids("resume", received.token_ids, self._sampling.vocabulary)


async def _built(
    prompts: PromptBuilder, completion: pb.Completion, layouts: Sequence[Layout], variables: Json
) -> list[PromptSegment]:
    async with time_limit(_ASSEMBLY_TIMEOUT_S, "The prompt was still being tokenised"):
        return await asyncio.to_thread(prompts.build, completion.messages, layouts, variables)


def _report(layout: Layout) -> MediaReport:
    return MediaReport(
        kind=layout.kind,
        tokens=contract.rows_of(contract.spans_of(layout)),
        width=layout.width,
        height=layout.height,
        timestamps_s=layout.timestamps_s,
        duration_s=layout.duration_s if layout.HasField("duration_s") else None,
    )
