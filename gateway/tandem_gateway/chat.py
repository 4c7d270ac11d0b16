"""One request from start to finish. The HTTP and gRPC APIs both call this."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from typing import NamedTuple

from tandem_core.errors import InvalidMedia
from tandem_core.runtime.deadlines import NEVER, Deadline
from tandem_core.text.reasoning import Phase
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MediaReport
from tandem_gateway.admission import Charge
from tandem_gateway.auth import Tenant
from tandem_gateway.dispatch.context import DecoderInput
from tandem_gateway.dispatch.crash_isolation import Quarantine
from tandem_gateway.dispatch.encode_call import EncodeCall
from tandem_gateway.dispatch.generate_call import GenerateCall
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.inputs import limits, threads
from tandem_gateway.inputs.processor import CheckedRequest, InputProcessor
from tandem_gateway.inputs.prompt import continues_reasoning, token_ids_of
from tandem_gateway.media.items import ReadSource, report_of
from tandem_gateway.outputs.choices import interleave
from tandem_gateway.outputs.processor import OutputProcessor
from tandem_gateway.telemetry import request_record

_LAST_KNOWN_FIELD = max(field.number for field in pb.Completion.DESCRIPTOR.fields)


class _Answer(NamedTuple):
    started: pb.Started
    first: pb.ChatResponse | None
    rest: AsyncIterator[pb.ChatResponse]
    outputs: list[OutputProcessor]


class Chat:
    def __init__(self, inputs: InputProcessor, pools: ReplicaPools, quarantine: Quarantine) -> None:
        self.model_names = inputs.model_names
        self.model_name = inputs.model_names[0]
        self._inputs = inputs
        self._pools = pools
        self._quarantine = quarantine

    async def complete(
        self,
        completion: pb.Completion,
        tenant: Tenant,
        charge: Charge,
        read_source: ReadSource,
        deadline: Deadline = NEVER,
    ) -> AsyncGenerator[pb.ChatResponse, None]:
        """Yields Started, the Deltas and Finished. Closing the generator cancels the request."""
        record = request_record.current.get()
        record.note_received(self.model_name, completion)
        # 1. Admit. The API has already counted the request against the gateway's own limit.
        charge.check_tokens()
        if not charge.is_resumed:
            self._pools.refuse_if_decoders_are_full(tenant.id)
        # 2. Check all that can be checked without decoding the media.
        with record.span.child("prepare"):
            request = await self._inputs.check(completion, tenant.id, read_source, deadline)
        charge.add_choices(request.n)
        async with AsyncExitStack() as stack:
            encode_call = stack.enter_context(closing(EncodeCall(request.context, request.media)))
            # 3 to 6. Plan, build the prompt, and generate the first token.
            try:
                answer = await stack.enter_async_context(self._start(request, encode_call, charge))
            except InvalidMedia:
                if not encode_call.has_video:
                    raise
                # Only decoding has shown the damage. Other frames, and so another prompt, avoid it.
                encode_call.require_verification()
                answer = await stack.enter_async_context(self._start(request, encode_call, charge))
            yield pb.ChatResponse(started=answer.started)
            if answer.first:
                yield answer.first
            async for delta in answer.rest:
                yield delta
        # 7. Finish.
        outputs = answer.outputs
        record.usage.reasoning_tokens = sum(output.reasoning_tokens for output in outputs)
        record.note_success(output.finish_reason for output in outputs)
        yield pb.ChatResponse(finished=record.finished(outputs[0].finish_reason))

    @asynccontextmanager
    async def _start(
        self, request: CheckedRequest, encode_call: EncodeCall, charge: Charge
    ) -> AsyncIterator[_Answer]:
        """Waits for the first token, so that every refusal comes before Started."""
        record = request.context.record
        # 3. Plan the media on an encoder. A layout says which tokens an item needs.
        planning_at = time.perf_counter()
        layouts = await encode_call.open()
        record.plan_s += time.perf_counter() - planning_at if layouts else 0.0
        reports = [report_of(layout) for layout in layouts]
        # 4. Build the prompt, and check that the answer fits in the context.
        decoder_input = await self._inputs.decoder_input(request, layouts, reports)
        outputs = await threads.run(
            request.context.tenant,
            limits.resumed_tokens(request.completion) * threads.VALUE_S,
            lambda: self._output_processors(request, decoder_input),
        )
        streams: list[AsyncGenerator[pb.ChatResponse, None]] = []
        for output in outputs:
            if output.finish_reason:
                continue  # This choice had ended before the request was resumed.
            # 5. Generate the choice on a decoder, which fetches the embeddings itself.
            call = GenerateCall(request.context, decoder_input, output.choice, output.token_ids)
            tokens = call.tokens(encode_call, is_first_choice=not streams)
            # 6. Turn its tokens into text.
            streams.append(output.deltas(tokens, record))
        usage = record.usage
        with (
            self._quarantine.guard(record.id, decoder_input),
            charge.spending_tokens(usage.prompt_tokens, lambda: usage.completion_tokens),
        ):
            async with aclosing(interleave(streams)) as deltas:
                first = await anext(deltas, None)
                started = self._started(request, decoder_input, reports)
                yield _Answer(started, first, deltas, outputs)

    async def tokenize(
        self,
        completion: pb.Completion,
        tenant: Tenant,
        read_source: ReadSource,
        deadline: Deadline = NEVER,
        *,
        is_plain: bool = False,
        adds_bos: bool = False,
    ) -> pb.Tokenized:
        """With `is_plain`, the Completion has one text, which is counted without the template."""
        record = request_record.current.get()
        record.note_received(self.model_name, completion)
        with record.span.child("prepare"):
            request = await self._inputs.check(completion, tenant.id, read_source, deadline)
        # This request will not run the vision tower, so a full queue must not refuse it.
        with closing(EncodeCall(request.context, request.media, is_admitted=True)) as encode_call:
            layouts = await encode_call.open()
        with record.span.child("assemble"):
            if is_plain:
                token_ids = await self._inputs.plain_tokens(completion, tenant.id, adds_bos)
            else:
                variables, tools = request.template_variables, request.tools.shown
                prompt = await self._inputs.prompt(completion, tenant.id, layouts, variables, tools)
                token_ids = list(token_ids_of(prompt))
        record.usage.prompt_tokens = len(token_ids)
        record.note_success()
        return pb.Tokenized(
            token_ids=token_ids,
            max_model_len=request.context.model.max_model_len,
            media=[report_of(layout) for layout in layouts],
            last_known_field=_LAST_KNOWN_FIELD,
        )

    def describe(self) -> pb.DescribeModelResponse:
        """Raises unless an encoder and a decoder can serve."""
        return self._pools.describe(self.model_name)

    def _output_processors(
        self, request: CheckedRequest, decoder_input: DecoderInput
    ) -> list[OutputProcessor]:
        tokenizer, reasoning = self._inputs.tokenizer, self._inputs.reasoning
        phase = Phase.ANSWERING
        if request.completion.continue_final_message:
            if continues_reasoning(request.completion.messages[-1]):
                phase = Phase.THINKING
        elif reasoning:
            phase = reasoning.phase_after_prompt(list(token_ids_of(decoder_input.prompt)))
        calls = request.tools.syntax
        outputs = [
            OutputProcessor(tokenizer, request.completion, choice, reasoning, phase, calls)
            for choice in range(request.n)
        ]
        # The choices of a resumed request have tokens already.
        request.context.record.usage.completion_tokens = sum(len(o.token_ids) for o in outputs)
        return outputs

    def _started(
        self, request: CheckedRequest, decoder_input: DecoderInput, reports: list[MediaReport]
    ) -> pb.Started:
        started = pb.Started(
            request_id=request.context.record.id,
            model=self.model_name,
            fingerprint=request.context.model.fingerprint,
            seed=decoder_input.sampling.seed,
            media=reports,
            last_known_field=_LAST_KNOWN_FIELD,
        )
        if request.completion.return_token_ids:
            started.prompt_token_ids.extend(token_ids_of(decoder_input.prompt))
        return started
