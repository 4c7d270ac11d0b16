"""The facts about a request that stay the same through all of its retries."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1.decoder_pb2 import LarkGrammar, PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.dispatch.replicas import ReplicaPools, ServedModel
from tandem_gateway.telemetry.request_record import RequestRecord


@dataclass(frozen=True, slots=True)
class RequestContext:
    pools: ReplicaPools
    model: ServedModel
    deadline: Deadline
    record: RequestRecord
    tenant: bytes
    is_resumed: bool  # Another gateway began the answer.


@dataclass(frozen=True, slots=True)
class DecoderInput:
    """What the Generate calls of a request's n choices have in common."""

    namespace: bytes
    prompt: Sequence[PromptSegment]
    sampling: Sampling
    conversation_key: bytes  # For routing.
    grammar: LarkGrammar | None = None
