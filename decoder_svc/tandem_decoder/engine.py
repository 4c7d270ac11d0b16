"""The thread that owns the scheduler and the model. A step is schedule, run, commit."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from tandem_core.errors import TandemError
from tandem_core.rpc import as_tandem_error
from tandem_core.v1 import sampling_pb2
from tandem_core.v1.decoder_pb2 import GeneratedToken, GenerateRequest
from tandem_decoder.grammar import Grammar
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.prompt import Prompt
from tandem_decoder.runner import run_step
from tandem_decoder.sampler import Scores, sample
from tandem_decoder.scheduler import Chunk, Scheduler
from tandem_decoder.sequence import Sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Produced:
    token: GeneratedToken
    finish_reason: sampling_pb2.FinishReason.ValueType


@dataclass(frozen=True, slots=True)
class NeedsRows:
    """The engine has let go of the job. Fetch these and submit it again."""

    handles: list[bytes]


Event = Produced | NeedsRows | TandemError


class Job:
    """One request, as shared between the event loop and the engine's thread."""

    def __init__(self, request: GenerateRequest, prompt: Prompt, grammar: Grammar | None) -> None:
        self.grammar = grammar
        self.sampling, self.choice = request.sampling, request.choice
        self.stop_token_ids = frozenset(request.sampling.stop_token_ids)
        # Kept to the end, so that recomputing after preemption needs no second fetch.
        self.rows: dict[bytes, Tensor] = {}
        self.sequence = Sequence(prompt, request.namespace, self.rows, request.resume_token_ids)
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.first_step_at: float | None = None
        self.cached_tokens = 0


class Engine:
    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.generated_tokens = 0
        self._model = model
        self._jobs: dict[Sequence, Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outbox: list[tuple[Job, Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(
            target=self._run, args=[asyncio.get_running_loop()], name="engine"
        )
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    def submit(self, job: Job) -> None:
        self._inbox.put(lambda: self._accept(job))

    def cancel(self, job: Job) -> None:
        """Safe at any time, and more than once."""
        self._inbox.put(lambda: self._drop(job))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._read_inbox():
                self._flush(loop)  # So that a fetch need not wait for the step.
                self._step()
                self._flush(loop)
        except BaseException:
            # The cache's books cannot be trusted now, and a decoder that lived on would only hang.
            log.critical("The engine failed outside any request", exc_info=True)
            os._exit(1)

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while not self._inbox.empty() or not (self.scheduler.has_work or self._outbox):
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._outbox:
            loop.call_soon_threadsafe(_deliver, self._outbox)
            self._outbox = []

    def _accept(self, job: Job) -> None:
        if spans := self.scheduler.spans_to_fetch(job.sequence):
            self._outbox.append((job, NeedsRows(list(dict.fromkeys(s.handle for s in spans)))))
        else:
            self._jobs[job.sequence] = job
            self.scheduler.add(job.sequence)

    def _drop(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)

    def _fail(self, job: Job, error: TandemError) -> None:
        self._drop(job)
        self._outbox.append((job, error))

    def _step(self) -> None:
        step = self.scheduler.schedule()
        for sequence in step.lacking_rows:
            self._accept(self._jobs.pop(sequence))
        if not step.chunks:
            return
        self._note_first_steps(step.chunks)
        try:
            logits = run_step(self._model, step.chunks, lambda sequence: self._jobs[sequence].rows)
        except Exception as raised:
            error = as_tandem_error(raised)
            for chunk in step.chunks:
                self._fail(self._jobs[chunk.sequence], error)
            return
        for chunk in step.chunks:
            self.scheduler.commit(chunk)
        for sequence, scores in logits.items():
            self._extend(self._jobs[sequence], scores)

    def _note_first_steps(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            job = self._jobs[chunk.sequence]
            if job.first_step_at is None:
                job.first_step_at = time.perf_counter()
                job.cached_tokens = min(chunk.start, len(chunk.sequence.prompt))

    def _extend(self, job: Job, logits: Scores) -> None:
        try:
            allowed = job.grammar.allowed() if job.grammar else None
            token = sample(logits, job.sampling, job.choice, job.sequence, allowed)
            if job.grammar and token.token_id not in job.stop_token_ids:
                job.grammar.advance([token.token_id])
        except Exception as error:
            self._fail(job, as_tandem_error(error))
            return
        job.sequence.token_ids.append(token.token_id)
        self.generated_tokens += 1
        finish_reason = sampling_pb2.FINISH_REASON_UNSPECIFIED
        if token.token_id in job.stop_token_ids:
            finish_reason = sampling_pb2.FINISH_REASON_STOP
        elif job.sequence.answer_length >= job.sampling.max_tokens:
            finish_reason = sampling_pb2.FINISH_REASON_LENGTH
        if finish_reason:
            self._drop(job)
        self._outbox.append((job, Produced(token, finish_reason)))


def _deliver(events: list[tuple[Job, Event]]) -> None:
    for job, event in events:
        job.events.put_nowait(event)
