"""Validates a GenerateRequest, and converts it to the engine's inputs."""

from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import ContextLengthExceeded, ContractViolation, InvalidRequest, Unavailable
from tandem_core.runtime.fairness import Owner
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_core.v1.layout_pb2 import EmbeddingShape
from tandem_decoder.engine.request_state import RequestInputs
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.scheduling.prompt import Prompt

# float32 cannot tell larger positions apart. The context length is not the limit, because the
# positions of a long video can exceed it.
_LAST_POSITION = 2**24


@dataclass(frozen=True, slots=True)
class RequestValidator:
    arch: Architecture
    dtype: str
    fingerprint: str
    max_model_len: int

    def validate(self, request: GenerateRequest) -> RequestInputs:
        if request.fingerprint not in ("", self.fingerprint):
            raise Unavailable(
                f"The decoder holds the model {self.fingerprint}, not {request.fingerprint}."
            )
        sampling, vocabulary = request.sampling, self.arch.vocabulary
        contract.check_sampling(sampling, vocabulary)
        if len(request.resume_token_ids) >= sampling.max_tokens:
            raise InvalidRequest(
                f"max_tokens ({sampling.max_tokens}) must be more than the "
                f"{len(request.resume_token_ids)} tokens to resume from.",
                param="max_tokens",
            )
        shapes = self._check_spans(request)
        # Check the length before building the prompt, because a span may claim billions of rows.
        length = contract.length_of(request.prompt)
        if length == 0:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        if length + sampling.max_tokens > self.max_model_len:
            raise ContextLengthExceeded(
                f"A prompt of {length} tokens and max_tokens of {sampling.max_tokens} do not fit "
                f"this decoder's context of {self.max_model_len}."
            )
        prompt = Prompt.of(request.prompt)
        contract.check_token_ids("prompt", prompt.token_ids, vocabulary)
        contract.check_token_ids("resume_token_ids", request.resume_token_ids, vocabulary)
        last = max(prompt.next_position + sampling.max_tokens - 1, int(prompt.positions.max()))
        if last > _LAST_POSITION:
            raise ContractViolation(
                f"The request reaches position {last}, but the last is {_LAST_POSITION}."
            )
        namespace = request.namespace
        if length > self.arch.context:
            # With dynamic RoPE scaling, all keys of such a prompt depend on its length.
            namespace += f" at {length}".encode()
        resumed = tuple(request.resume_token_ids)
        owner = Owner(request.tenant, request.request_id)
        return RequestInputs(prompt, shapes, namespace, sampling, request.choice, resumed, owner)

    def _check_spans(self, request: GenerateRequest) -> dict[bytes, EmbeddingShape]:
        spans = [segment.span for segment in request.prompt if segment.HasField("span")]
        if spans:
            contract.check_fingerprint(request.encoder.fingerprint, self.fingerprint)
        shapes: dict[bytes, EmbeddingShape] = {}
        for span in spans:
            contract.check_span(span)
            wanted = EmbeddingShape(
                rows=span.shape.rows,
                planes=self.arch.planes,
                width=self.arch.width,
                dtype=contract.DTYPES[self.dtype],
            )
            contract.check_shape(span.shape, wanted, by="the decoder's model")
            first = shapes.setdefault(span.handle, span.shape)
            contract.check_shape(span.shape, first, by="another span with its handle")
        return shapes
