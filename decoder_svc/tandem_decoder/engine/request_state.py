"""The state of one request, which the event loop and the engine's thread share."""

import asyncio
import time
from dataclasses import dataclass, field

from torch import Tensor

from tandem_core.errors import TandemError
from tandem_core.runtime.fairness import NOBODY, Owner
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.layout_pb2 import EmbeddingShape
from tandem_core.v1.replica_pb2 import PeakMemory
from tandem_core.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Sampling
from tandem_decoder.engine.stages import Stages
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.sampling.grammar import Grammar
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class RequestInputs:
    """The parts of a GenerateRequest that the engine needs, after validation."""

    prompt: Prompt
    shapes: dict[bytes, EmbeddingShape]  # The shape of each embedding, by its handle.
    namespace: bytes  # Only requests with the same namespace share KV cache blocks.
    sampling: Sampling
    choice: int = 0
    resume_token_ids: tuple[int, ...] = ()
    owner: Owner = NOBODY


@dataclass(slots=True)
class Output:
    """A token or a notice for the caller. decoder.proto describes the fields."""

    token: GeneratedToken | None
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    is_alone: bool = False
    notice_id: str = ""


@dataclass(slots=True)
class FetchStats:
    # The times count only the fetches before the request's first step.
    fetch_s: float = 0
    media_decode_s: float = 0
    tower_s: float = 0
    encoder_peak: PeakMemory = field(default_factory=PeakMemory)


class RequestState:
    def __init__(self, inputs: RequestInputs, stages: Stages) -> None:
        self.inputs = inputs
        self.stop_token_ids = frozenset(inputs.sampling.stop_token_ids)
        self.max_length = len(inputs.prompt) + inputs.sampling.max_tokens
        self.stages = stages
        self.arrived_at = time.perf_counter()

        # The event loop sets these while the engine does not have the request.
        self.grammar: Grammar | None = None
        # The engine drops them when the prompt is in the KV cache.
        self.embeddings: dict[bytes, Tensor] = {}
        self.fetch_stats = FetchStats()

        # The engine's thread changes these.
        self.sequence = Sequence(
            inputs.prompt, inputs.namespace, self.embeddings, inputs.resume_token_ids, inputs.owner
        )
        self.draw = Draw(inputs.sampling, inputs.choice, self.sequence)
        self.first_step_at: float | None = None
        self.num_cached_tokens = 0
        self.has_embedding_memory = False
        self.has_ended = False

        # The event loop reads these queues.
        self.outputs: asyncio.Queue[Output | TandemError] = asyncio.Queue()
        # The embeddings that the engine needs before it goes on. An empty list means that it has
        # dropped all embeddings, so their memory is free.
        self.handles_to_fetch: asyncio.Queue[list[bytes]] = asyncio.Queue()

    def note_prefill_start(self) -> None:
        """Call this before the first step, and before the first step after a preemption."""
        cached, pending = self.sequence.num_computed_tokens, self.sequence.num_pending_tokens
        tokens = {"tandem.cached_tokens": cached, "tandem.computed_tokens": pending}
        self.stages.enter("prefill", tokens)
        if self.first_step_at is None:
            self.first_step_at = time.perf_counter()
            self.num_cached_tokens = min(cached, len(self.inputs.prompt))
