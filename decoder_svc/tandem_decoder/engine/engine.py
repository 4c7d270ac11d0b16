"""The thread that owns the scheduler and the model. A step is schedule, run, commit."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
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
from tandem_decoder.sampling import cpu, gpu
from tandem_decoder.scheduling.scheduler import Chunk, Scheduler
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.worker.runner import run_step

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _StepResult:
    computed_chunks: list[Chunk]
    outcomes: dict[RequestState, cpu.Outcome]  # The next token, or an error.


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
        # Chosen by the kernels, not the device, so that Triton's interpreter runs the GPU sampler.
        self._sample_all = gpu.sample_all if model.ops.name == "triton" else cpu.sample_all
        self._is_idle = True
        self._requests: dict[Sequence, RequestState] = {}
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._outbox = Outbox(stream_interval)

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._loop, args=[loop], name="engine")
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

    async def call_between_steps(self, call: Call) -> None:
        """Makes the call in the engine's thread, and waits until it has returned."""
        done = asyncio.Event()
        self._inbox.put(call)
        self._inbox.put(partial(self._outbox.put, done.set))
        await done.wait()

    def _loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        try:
            devices.set_current_device(self._model.ops.device)
            while self._read_inbox():
                began_at = time.perf_counter()
                chunks = self._schedule()
                self._flush_outbox(event_loop, chunks)
                if chunks:
                    result = self._run_model(chunks)
                    self._commit(result)
                    step_s = time.perf_counter() - began_at
                    self._outbox.record_step(step_s)
                    self.busy_s += step_s
        except BaseException:
            # The block pool may be inconsistent, and without this thread every request would hang.
            log.critical("The engine failed outside any request", exc_info=True)
            os._exit(1)

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. Returns False when the engine must stop."""
        while not self._inbox.empty() or not (self.scheduler.has_work or self._outbox):
            if not self.scheduler.has_work:
                self._is_idle = True
                self.progress.tick()
            call = self._inbox.get()
            self._is_idle = False
            if call is None:
                return False
            call()
        return True

    def _flush_outbox(self, event_loop: asyncio.AbstractEventLoop, next_step: list[Chunk]) -> None:
        # Keep tokens buffered only if the next step has no prefill, because a prefill is slow.
        is_decode_only = next_step and all(chunk.end - chunk.start == 1 for chunk in next_step)
        if is_decode_only and not self._outbox.is_due:
            return
        if calls := self._outbox.take():
            event_loop.call_soon_threadsafe(_call_all, calls)

    def _schedule(self) -> list[Chunk]:
        step = self.scheduler.schedule()
        for sequence in step.missing_embeddings:
            self._add(self._requests.pop(sequence))
        return step.chunks

    def _run_model(self, chunks: list[Chunk]) -> _StepResult:
        self._record_prefill_starts(chunks)
        sampled = [self._requests[chunk.sequence] for chunk in chunks if chunk.needs_logits]
        try:
            logits = run_step(self._model, chunks, lambda each: self._requests[each].embeddings)
            return _StepResult(chunks, {} if logits is None else self._sample(sampled, logits))
        except Exception as error:
            devices.check_usable(self._model.ops.device)
            if len(chunks) == 1:
                return _StepResult([], {self._requests[chunks[0].sequence]: as_tandem_error(error)})
        finally:
            self.progress.tick()
        # One request may be the cause, or the whole batch may not have fitted in memory.
        log.warning("A step of %d requests failed, so each runs alone", len(chunks))
        result = _StepResult([], {})
        for chunk in chunks:
            retried = self._run_model([chunk])
            result.computed_chunks += retried.computed_chunks
            result.outcomes |= retried.outcomes
        return result

    def _sample(
        self, requests: list[RequestState], logits: Tensor
    ) -> dict[RequestState, cpu.Outcome]:
        draws, errors = [], {}
        for request in requests:
            try:
                allowed = request.grammar.allowed() if request.grammar else None
            except Exception as error:
                allowed = None
                errors[request] = as_tandem_error(error)
            inputs = request.inputs
            draws.append(cpu.Draw(inputs.sampling, inputs.choice, request.sequence, allowed))
        return dict(zip(requests, self._sample_all(logits, draws), strict=True)) | errors

    def _commit(self, result: _StepResult) -> None:
        for chunk in result.computed_chunks:
            self.scheduler.commit(chunk)
            if chunk.needs_logits:
                self._drop_embeddings(self._requests[chunk.sequence])
        for request, outcome in result.outcomes.items():
            if isinstance(outcome, cpu.NotFinite):
                # The causal mask does not stop a NaN, so earlier tokens of the chunk may be
                # corrupt too. Remove all of this request's blocks from the prefix cache.
                self.scheduler.pool.uncache(request.sequence.blocks)
            if isinstance(outcome, Exception):
                self._fail(request, outcome)
                continue
            try:
                self._append_token(request, outcome)
            except Exception as error:
                self._fail(request, error)

    def _append_token(self, request: RequestState, token: GeneratedToken) -> None:
        sequence = request.sequence
        was_alone = self.scheduler.is_alone(sequence)
        sequence.token_ids.append(token.token_id)
        self.generated_tokens += 1
        output = Output(token, is_alone=was_alone and self.scheduler.is_alone(sequence))
        if token.token_id in request.stop_token_ids:
            output.finish_reason = FINISH_REASON_STOP
        elif sequence.num_output_tokens >= request.inputs.sampling.max_tokens:
            output.finish_reason = FINISH_REASON_LENGTH
        elif request.grammar:
            request.grammar.advance([token.token_id])
        send = partial(request.outputs.put_nowait, output)
        if output.finish_reason:
            self._outbox.put(send)
            request.stages.end()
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
        self._drop_embeddings(request)

    def _drop_embeddings(self, request: RequestState) -> None:
        request.embeddings.clear()
        if request.has_embedding_memory:
            request.has_embedding_memory = False
            self._outbox.put(partial(request.handles_to_fetch.put_nowait, []))

    def _fail(self, request: RequestState, error: Exception) -> None:
        self._remove(request)
        self._outbox.put(partial(request.outputs.put_nowait, as_tandem_error(error)))

    def _record_prefill_starts(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            request = self._requests[chunk.sequence]
            if request.stages.current not in ("prefill", "decode"):
                pending = chunk.sequence.num_pending_tokens
                tokens = {"tandem.cached_tokens": chunk.start, "tandem.computed_tokens": pending}
                request.stages.enter("prefill", tokens)
            if request.first_step_at is None:
                request.first_step_at = time.perf_counter()
                request.num_cached_tokens = min(chunk.start, len(chunk.sequence.prompt))

    def _record_preemption(self, sequence: Sequence) -> None:
        self._requests[sequence].stages.enter("preempted")


def _call_all(calls: list[Call]) -> None:
    for call in calls:
        call()
