"""The thread that owns the scheduler and the model. A step is schedule, run, sample, commit.

On a GPU, steps overlap. The engine launches a step's model while the previous step still runs, and
commits the previous step after that. So the GPU always has work while Python runs.
"""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tandem_compute import devices
from tandem_core.rpc.status import as_tandem_error
from tandem_core.runtime.health import Progress
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tandem_decoder.engine.outbox import Call, Outbox
from tandem_decoder.engine.request_state import Output, RequestState
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.sampling.draws import NotFinite, Sampled
from tandem_decoder.scheduling.scheduler import Chunk, Scheduler
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.worker.runner import new_sampler, run_step

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _LaunchedStep:
    chunks: list[Chunk]
    sampled: Sampled  # One outcome for each chunk that needs logits.


class Engine:
    """The event loop calls the public methods. They reach the engine's thread through the inbox."""

    def __init__(self, model: Transformer, scheduler: Scheduler, stream_interval: int) -> None:
        self.scheduler = scheduler
        self.generated_tokens = 0
        self.busy_s = 0.0
        # A request that waits for an encoder is outside the engine, so its wait is not a stall.
        self.progress = Progress("engine", lambda: not (self._is_idle and self._inbox.empty()))
        model.after_each_layer = self.progress.tick
        scheduler.on_preemption = self._record_preemption
        self._model = model
        self._sampler = new_sampler(model, scheduler.max_running)
        # A CPU has finished a step when the call returns, so there is nothing to overlap.
        self._can_overlap = model.ops.name == "triton"
        self._in_flight: _LaunchedStep | None = None  # Launched, and not yet committed.
        self._deliver: Callable[[list[Call]], object] = _call_all
        self._is_idle = True
        self._requests: dict[Sequence, RequestState] = {}
        # Sequences with states that were in a failed step, and where their chunks ended.
        self._failed_at: dict[Sequence, int] = {}
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._outbox = Outbox(stream_interval)

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        self._deliver = lambda calls: loop.call_soon_threadsafe(_call_all, calls)
        thread = threading.Thread(target=self._loop, name="engine")
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    def submit(self, request: RequestState) -> None:
        """The engine answers on the request's `outputs` and `handles_to_fetch`."""
        self._inbox.put(partial(self._add, request))

    def cancel(self, request: RequestState) -> None:
        """Safe to call at any time, and more than once."""
        self._inbox.put(partial(self._remove, request))

    async def withdraw(self, request: RequestState) -> None:
        """Takes the request back and drops its embeddings. Submit it again, unless it has ended."""
        await self.call_between_steps(partial(self._remove, request))
        request.stages.enter("queue")
        while not request.handles_to_fetch.empty():
            request.handles_to_fetch.get_nowait()

    async def call_between_steps(self, call: Call) -> None:
        """Makes the call in the engine's thread, and waits until it has returned."""
        done = asyncio.Event()
        self._inbox.put(self._commit)
        self._inbox.put(call)
        self._inbox.put(partial(self._outbox.put, done.set))
        await done.wait()

    def _loop(self) -> None:
        try:
            devices.set_current_device(self._model.ops.device)
            while self._read_inbox():
                self._step()
        except BaseException:
            # The block pool may be inconsistent, and without this thread every request would hang.
            log.critical("The engine failed outside any request", exc_info=True)
            os._exit(1)

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. Returns False when the engine must stop."""
        while not self._inbox.empty() or not (self._has_work or self._outbox):
            if not self._has_work:
                self._is_idle = True
                self.progress.tick()
            call = self._inbox.get()
            self._is_idle = False
            if call is None:
                return False
            call()
        return True

    @property
    def _has_work(self) -> bool:
        return self.scheduler.has_work or self._in_flight is not None

    def _step(self) -> None:
        began_at, previous = time.perf_counter(), self._in_flight
        chunks = self._schedule()
        self._flush_outbox(previous.chunks if previous else chunks)
        if self._failed_at and any(c.start < self._failed_at.get(c.sequence, 0) for c in chunks):
            self._run_apart(chunks)
        elif chunks:
            # A request that runs alone sends each token before its next step, which may crash.
            is_alone = self.scheduler.is_alone(chunks[0].sequence)
            self._run(chunks, overlap=self._can_overlap and not is_alone)
        else:
            self._commit()
        if chunks or previous:
            step_s = time.perf_counter() - began_at
            self._outbox.record_step(step_s)
            self.busy_s += step_s

    def _flush_outbox(self, next_step: list[Chunk]) -> None:
        # Keep tokens buffered only if the next step has no prefill, because a prefill is slow.
        is_decode_only = next_step and all(chunk.end - chunk.start == 1 for chunk in next_step)
        if is_decode_only and not self._outbox.is_due:
            return
        if calls := self._outbox.take():
            self._deliver(calls)

    def _schedule(self) -> list[Chunk]:
        step = self.scheduler.schedule()
        for sequence in step.missing_embeddings:
            self._add(self._requests.pop(sequence))
        return step.chunks

    def _run(self, chunks: list[Chunk], *, overlap: bool) -> None:
        """With `overlap`, the step stays in flight until the next one is launched."""
        requests = [self._requests[chunk.sequence] for chunk in chunks]
        for request in requests:
            if request.stages.current not in ("prefill", "decode"):
                request.note_prefill_start()
        previous_tokens = self._in_flight.sampled.on_gpu if self._in_flight else None
        try:
            logits = run_step(self._model, chunks, self._embeddings_of, previous_tokens)
        except Exception as error:
            self._retry(chunks, error)
            return
        self.progress.tick()
        # A grammar needs the previous token. So the sampler waits for it, though the model did not.
        self._commit()
        try:
            sampled = self._sample(chunks, requests, logits)
        except Exception as error:
            self._retry(chunks, error)
            return
        self._in_flight = _LaunchedStep(chunks, sampled)
        self._advance(chunks, requests)
        if not overlap:
            self._commit()

    def _sample(
        self, chunks: list[Chunk], requests: list[RequestState], logits: Tensor | None
    ) -> Sampled:
        """A request that ended in the previous step still has a row. Its token is not used."""
        if logits is None:
            return Sampled.nothing(self._model.ops.device)
        draws = []
        for chunk, request in zip(chunks, requests, strict=True):
            if chunk.needs_logits:
                draws.append(request.draw)
                if request.grammar and not chunk.is_stale:
                    try:
                        request.draw.allowed = request.grammar.allowed()
                    except Exception as error:
                        self._fail(request, error)
        return self._sampler(logits, draws)

    def _advance(self, chunks: list[Chunk], requests: list[RequestState]) -> None:
        """Updates the sequences as if the step had finished, so that the next can be scheduled."""
        sampled_row = 0
        for chunk, request in zip(chunks, requests, strict=True):
            if not chunk.is_stale:
                self.scheduler.advance(chunk)
                if chunk.needs_logits:
                    self._drop_embeddings(request)
                    # The last token gets no placeholder, and so no row in the next step.
                    if chunk.end + 1 < request.max_length:
                        chunk.sequence.add_placeholder(sampled_row)
            if chunk.needs_logits:
                sampled_row += 1

    def _retry(self, chunks: list[Chunk], error: Exception) -> None:
        """One request may be the cause, or the whole batch may not have fitted in memory."""
        devices.check_usable(self._model.ops.device)
        self.progress.tick()
        self._commit()
        if len(chunks) == 1:
            if not chunks[0].is_stale:
                self._fail(self._requests[chunks[0].sequence], error)
            return
        log.warning("A step of %d requests failed, so each runs alone", len(chunks))
        for chunk in chunks:
            if chunk.state and not chunk.is_stale:
                # The step may have changed its state, so it starts again from a saved one.
                self._failed_at[chunk.sequence] = chunk.end
                self.scheduler.preempt(chunk.sequence)
        self._run_apart(chunks)

    def _run_apart(self, chunks: list[Chunk]) -> None:
        self._commit()
        for chunk in chunks:
            if not chunk.is_stale:
                self._run([chunk], overlap=False)

    def _commit(self) -> None:
        """Waits for the step in flight, if there is one, and hands out its tokens."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        outcomes = iter(step.sampled.wait())
        for chunk in step.chunks:
            outcome = next(outcomes) if chunk.needs_logits else None
            if chunk.is_stale:
                continue
            self.scheduler.cache_blocks(chunk)
            request = self._requests[chunk.sequence]
            if isinstance(outcome, GeneratedToken):
                try:
                    self._append_token(request, outcome)
                except Exception as error:
                    self._fail(request, error)
            elif outcome is not None:
                if isinstance(outcome, NotFinite):
                    # The causal mask does not stop a NaN, so earlier tokens of the chunk may be
                    # corrupt too. Remove all of this request from the prefix cache.
                    self.scheduler.caches.uncache(chunk.sequence)
                self._fail(request, outcome)

    def _append_token(self, request: RequestState, token: GeneratedToken) -> None:
        sequence, token_id = request.sequence, token.token_id
        sequence.drop_placeholder()
        was_alone = self.scheduler.is_alone(sequence)
        sequence.token_ids.append(token_id)
        self.generated_tokens += 1
        output = Output(token, is_alone=was_alone and self.scheduler.is_alone(sequence))
        if token_id in request.stop_token_ids:
            output.finish_reason = FINISH_REASON_STOP
        elif len(sequence.token_ids) >= request.max_length:
            output.finish_reason = FINISH_REASON_LENGTH
        elif request.grammar:
            request.grammar.advance([token_id])
        send = partial(request.outputs.put_nowait, output)
        if output.finish_reason:
            self._outbox.put(send)
            request.stages.end()
            request.has_ended = True
            self._remove(request)
        else:
            # The first token is sent at once. So is each token of a request that runs alone,
            # because the caller must know how far the request came if the decoder crashes.
            self._outbox.put(send, can_wait=request.stages.current == "decode" and not was_alone)
            request.stages.enter("decode")

    def _add(self, request: RequestState) -> None:
        if handles := self.scheduler.handles_to_fetch(request.sequence):
            self._outbox.put(partial(request.handles_to_fetch.put_nowait, handles))
        else:
            self._requests[request.sequence] = request
            request.has_embedding_memory = True
            self.scheduler.add(request.sequence)

    def _remove(self, request: RequestState) -> None:
        self.scheduler.remove(request.sequence)
        self._requests.pop(request.sequence, None)
        self._failed_at.pop(request.sequence, None)
        self._drop_embeddings(request)

    def _drop_embeddings(self, request: RequestState) -> None:
        request.embeddings.clear()
        if request.has_embedding_memory:
            request.has_embedding_memory = False
            self._outbox.put(partial(request.handles_to_fetch.put_nowait, []))

    def _fail(self, request: RequestState, error: Exception) -> None:
        request.has_ended = True
        self._remove(request)
        self._outbox.put(partial(request.outputs.put_nowait, as_tandem_error(error)))

    def _embeddings_of(self, sequence: Sequence) -> dict[bytes, Tensor]:
        return self._requests[sequence].embeddings

    def _record_preemption(self, sequence: Sequence) -> None:
        self._requests[sequence].stages.enter("preempted")


def _call_all(calls: list[Call]) -> None:
    for call in calls:
        call()
