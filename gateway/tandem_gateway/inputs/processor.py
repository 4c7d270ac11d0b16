"""Checks a Completion, and builds what the encoder and the decoder need from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tandem_core import contract
from tandem_core.errors import InvalidRequest, ModelNotFound, Unavailable
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.text.reasoning import Reasoning
from tandem_core.text.template import ChatTemplate, check_shows_images
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.decoder_pb2 import LarkGrammar, PromptSegment
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MediaReport
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.dispatch import routing
from tandem_gateway.dispatch.context import DecoderInput, RequestContext
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.inputs import context_length, limits, structured_output, threads
from tandem_gateway.inputs.prompt import PromptBuilder, check_messages
from tandem_gateway.inputs.sampling_params import SamplingDefaults
from tandem_gateway.inputs.tools.processor import CheckedTools, ToolProcessor
from tandem_gateway.inputs.tools.prompt import ShownTools
from tandem_gateway.media.items import MediaDefaults, ReadSource, RequestMedia, collect_media
from tandem_gateway.telemetry import request_record

_MAX_CHOICES = 128
_PROMPT_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True)
class CheckedRequest:
    completion: Completion
    n: int
    sampling: Sampling  # With the model's defaults. max_tokens may still be unset.
    grammar: LarkGrammar | None
    template_variables: Json
    tools: CheckedTools
    media: RequestMedia
    context: RequestContext


class InputProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_names: Sequence[str],
        pools: ReplicaPools,
        defaults: MediaDefaults,
    ) -> None:
        self.model_names = model_names  # Answers have the first.
        self.tokenizer = Tokenizer(checkpoint)
        self.reasoning = Reasoning.of(checkpoint, self.tokenizer)
        self._pools = pools
        self._media_defaults = defaults
        template = ChatTemplate(checkpoint)
        if defaults.max_images != 0:
            check_shows_images(template, checkpoint, self.tokenizer)
        # Of all families, only InternVL's original checkpoints have a tokenizer that adds one.
        self._bos = (
            template.constants["bos_token"] if template.constants.get("add_bos_token") else ""
        )
        self._prompts = PromptBuilder(
            template,
            self.tokenizer,
            bool(self.reasoning),
            checkpoint.text_family.tool_format,
            checkpoint.text_family.turn_start,
        )
        self._sampling = SamplingDefaults(checkpoint, self.tokenizer)
        # A tokenizer can have markers that the model cannot write.
        markers = [at for at in self.tokenizer.markers.values() if at < self._sampling.vocab_size]
        self._tools = ToolProcessor(self._prompts.tools.format, markers, self.reasoning)

    async def check(
        self, completion: Completion, tenant: bytes, read_source: ReadSource, deadline: Deadline
    ) -> CheckedRequest:
        n = completion.n if completion.HasField("n") else 1
        resumed_tokens = limits.resumed_tokens(completion)
        values = len(completion.messages) + len(completion.sampling.logit_bias) + resumed_tokens
        values += len(completion.choices) + 100 * len(completion.tools)
        characters = len(completion.chat_template_kwargs) + len(completion.regex)
        characters += len(completion.sampling.json_schema) + limits.tool_characters(completion)
        estimate_s = values * threads.VALUE_S / 10 + characters * threads.CHARACTER_S
        sampling, grammar, variables, tools = await threads.run(
            tenant, estimate_s, lambda: self._check_fields(completion, n)
        )
        media = await collect_media(completion, self._media_defaults, read_source)
        model = await self._pools.wait_for_model(deadline)
        if completion.HasField("resume") and completion.resume.fingerprint != model.fingerprint:
            raise Unavailable(
                f"The answer was begun by the model {completion.resume.fingerprint}, and this "
                f"gateway serves {model.fingerprint}. Ask again from the start."
            )
        await self._check_length(completion, tenant, model.max_model_len)
        if any(item.kind != MEDIA_KIND_IMAGE for item in media.items):
            # The encoder fits a video into the context that the text and the answer leave free.
            text_only = await self.prompt(
                completion, tenant, [Layout()] * len(media.items), variables, tools.shown
            )
            media = replace(
                media,
                text_tokens=contract.length_of(text_only),
                answer_tokens=sampling.max_tokens or sampling.min_tokens,
            )
        record = request_record.current.get()
        context = RequestContext(self._pools, model, deadline, record, tenant, resumed_tokens > 0)
        return CheckedRequest(completion, n, sampling, grammar, variables, tools, media, context)

    async def prompt(
        self,
        completion: Completion,
        tenant: bytes,
        layouts: Sequence[Layout],
        variables: Json,
        tools: ShownTools,
    ) -> list[PromptSegment]:
        self._media_defaults.check_counts(layouts)
        messages = completion.messages
        values = len(messages) + sum(len(layout.segments) for layout in layouts)
        estimate_s = threads.SHORT_S + 10 * values * threads.VALUE_S
        estimate_s += context_length.characters_in(completion) * threads.CHARACTER_S
        build = partial(self._prompts.build, continues=completion.continue_final_message)
        async with time_limit(_PROMPT_TIMEOUT_S, "The prompt was still being tokenised"):
            return await threads.run(
                tenant, estimate_s, lambda: build(messages, layouts, variables, tools=tools)
            )

    async def plain_tokens(
        self, completion: Completion, tenant: bytes, adds_bos: bool
    ) -> list[int]:
        """The tokens of the first message's first text, without the chat template."""
        text, tokenizer = completion.messages[0].parts[0].text, self.tokenizer
        bos = self._bos if adds_bos else ""
        estimate_s = len(text) * threads.CHARACTER_S
        return await threads.run(
            tenant, estimate_s, lambda: tokenizer.encode(bos + tokenizer.escape(text))
        )

    async def decoder_input(
        self, request: CheckedRequest, layouts: Sequence[Layout], reports: Sequence[MediaReport]
    ) -> DecoderInput:
        """Raises ContextLengthExceeded unless the prompt and the answer both fit."""
        completion, media, record = request.completion, request.media, request.context.record
        sampling = Sampling()
        sampling.CopyFrom(request.sampling)
        with record.span.child("assemble"):
            tenant, variables = request.context.tenant, request.template_variables
            prompt = await self.prompt(completion, tenant, layouts, variables, request.tools.shown)
            text_tokens = sum(len(segment.tokens.token_ids) for segment in prompt)
            media_tokens = [report.tokens for report in reports]
            sampling.max_tokens = context_length.resolve_max_tokens(
                text_tokens, media_tokens, request.sampling, request.context.model.max_model_len
            )
        record.note_input(text_tokens, reports, sampling, request.n)
        context_length.check_resumption(completion.resume, sampling.max_tokens)
        key = routing.conversation_key(completion, media)
        return DecoderInput(media.namespace, prompt, sampling, key, request.grammar)

    async def _check_length(self, completion: Completion, tenant: bytes, limit: int) -> None:
        characters = context_length.characters_in(completion)
        context_length.check_characters(characters, self.tokenizer.longest_token, limit)
        if context_length.may_have_too_many_tokens(characters):
            await threads.run(
                tenant,
                characters * threads.CHARACTER_S,
                lambda: context_length.check_tokens(completion, self.tokenizer.encode, limit),
            )

    def _check_fields(
        self, completion: Completion, n: int
    ) -> tuple[Sampling, LarkGrammar | None, Json, CheckedTools]:
        """Returns the sampling parameters, the grammar, the template's variables and the tools."""
        if completion.model not in ("", *self.model_names):
            raise ModelNotFound.instead_of(completion.model, self.model_names[0])
        if not 1 <= n <= _MAX_CHOICES:
            raise InvalidRequest(f"n must be from 1 to {_MAX_CHOICES}, not {n}.", param="n")
        check_messages(completion.messages)
        answers = completion.resume.answers
        if completion.HasField("resume") and len(answers) != n:
            message = f"resume has {len(answers)} answers, and n is {n}."
            raise InvalidRequest(message, param="resume")
        for received in answers:
            contract.check_token_ids("resume", received.token_ids, self._sampling.vocab_size)
        sampling = self._sampling.apply_to(completion)
        structured_output.check_patterns(completion)
        grammar = structured_output.grammar_of(completion)
        variables = self._prompts.variables_for(completion)
        if completion.tools and "tools" in variables:
            raise InvalidRequest("tools is also in chat_template_kwargs. Give one.", param="tools")
        tools = self._tools.check(completion, sampling)
        return sampling, grammar or tools.grammar, variables, tools
