"""One request, as shared between the event loop and the engine's thread."""

import asyncio
import time

from torch import Tensor

from tandem_core.errors import TandemError
from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse
from tandem_core.v1.replica_pb2 import PeakMemory
from tandem_core.v1.sampling_pb2 import Timings
from tandem_decoder.engine.stages import Stages
from tandem_decoder.sampling.grammar import Grammar
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.service.validation import CheckedRequest


class RequestState:
    def __init__(
        self, request: GenerateRequest, checked: CheckedRequest, deadline: Deadline, stages: Stages
    ) -> None:
        self.request = request
        self.shapes = checked.shapes
        self.deadline = deadline
        self.sampling = request.sampling
        self.stop_token_ids = frozenset(request.sampling.stop_token_ids)
        self.grammar: Grammar | None = None
        # Kept to the end, so that recomputing after preemption needs no second fetch.
        self.rows: dict[bytes, Tensor] = {}
        self.sequence = Sequence(
            checked.prompt, checked.namespace, self.rows, request.resume_token_ids
        )
        # For the caller.
        self.output: asyncio.Queue[GenerateResponse | TandemError] = asyncio.Queue()
        # Each time the engine lets go: the handles to fetch before it goes on, or none at the end.
        self.needs: asyncio.Queue[list[bytes]] = asyncio.Queue()
        self.others_paused = asyncio.Event()
        self.trial_ended = asyncio.Event()

        self.stages = stages
        self.encoder_peak = PeakMemory()
        self.timings = Timings()
        self.arrived_at = time.perf_counter()
        self.first_step_at: float | None = None
        self.cached_tokens = 0
