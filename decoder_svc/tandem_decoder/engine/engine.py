"""The thread that owns the scheduler and the model. A step is schedule, run, commit."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from tandem_compute import devices
from tandem_core.rpc.status import as_tandem_error
from tandem_core.runtime.health import Progress
from tandem_core.v1.decoder_pb2 import GeneratedToken, GenerateResponse
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tandem_decoder.engine.outbox import Call, Outbox
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.sampling import cpu, gpu
from tandem_decoder.scheduling.scheduler import Chunk, Scheduler
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.worker.runner import run_step

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Transformer, scheduler: Scheduler, stream_interval: int) -> None:
        self.scheduler = scheduler
        self.generated_tokens = 0
        self.busy_s = 0.0
        # A job that waits for rows is not here, so waiting on an encoder is no stall.
        self.progress = Progress("engine", lambda: not (self._is_idle and self._inbox.empty()))
        model.after_each_layer = self.progress.tick
        scheduler.on_preemption = lambda sequence: self._jobs[sequence].stages.enter("preempted")
        self._model = model
        # By the kernels and not the device, so that Triton's interpreter runs the GPU's sampler.
        self._sample_all = (gpu if model.ops.name == "triton" else cpu).sample_all
        self._is_idle = True
        self._paused_for: RequestState | None = None
        self._jobs: dict[Sequence, RequestState] = {}
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._outbox = Outbox(stream_interval)

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, args=[loop], name="engine")
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    def submit(self, job: RequestState) -> None:
        self._inbox.put(lambda: self._accept(job))

    def pause_for(self, job: RequestState) -> None:
        """No step runs from `others_paused` until the job is submitted or cancelled."""
        self._inbox.put(lambda: self._pause(job))

    def cancel(self, job: RequestState) -> None:
        """Safe at any time, and more than once."""
        self._inbox.put(lambda: self._drop(job))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            devices.use_in_this_thread(self._model.ops.device)
            while self._read_inbox():
                began_at = time.perf_counter()
                chunks = self._schedule() if self._can_step else []
                # Tokens wait only for a step that is all answers, and so as quick as the last.
                is_quick = chunks and all(chunk.end - chunk.start == 1 for chunk in chunks)
                if self._outbox.is_due or not is_quick:
                    self._flush(loop)
                if chunks:
                    self._step(chunks)
                    self._outbox.note_step(seconds := time.perf_counter() - began_at)
                    self.busy_s += seconds
        except BaseException:
            # The cache's books cannot be trusted now, and a decoder that lived on would only hang.
            log.critical("The engine failed outside any request", exc_info=True)
            os._exit(1)

    @property
    def _can_step(self) -> bool:
        return self.scheduler.has_work and not self._paused_for

    def _read_inbox(self) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while not self._inbox.empty() or not (self._can_step or self._outbox):
            if not self._can_step:
                self._is_idle = True
                self.progress.tick()
            command = self._inbox.get()
            self._is_idle = False
            if command is None:
                return False
            command()
        return True

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        if calls := self._outbox.take():
            loop.call_soon_threadsafe(_deliver, calls)

    def _pause(self, job: RequestState) -> None:
        self._paused_for = job
        self._outbox.put(job.others_paused.set)

    def _end_pause(self, job: RequestState) -> None:
        if self._paused_for is job:
            self._paused_for = None

    def _accept(self, job: RequestState) -> None:
        self._end_pause(job)
        if spans := self.scheduler.spans_to_fetch(job.sequence):
            handles = list(dict.fromkeys(span.handle for span in spans))
            self._outbox.put(partial(job.needs.put_nowait, handles))
        else:
            self._jobs[job.sequence] = job
            self.scheduler.add(job.sequence)

    def _drop(self, job: RequestState) -> None:
        self._end_pause(job)
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
            self._outbox.put(job.trial_ended.set)
            self._outbox.put(partial(job.needs.put_nowait, []))
        job.rows.clear()

    def _fail(self, job: RequestState, error: Exception) -> None:
        self._drop(job)
        self._outbox.put(partial(job.output.put_nowait, as_tandem_error(error)))

    def _schedule(self) -> list[Chunk]:
        step = self.scheduler.schedule()
        for sequence in step.lacking_rows:
            self._accept(self._jobs.pop(sequence))
        return step.chunks

    def _step(self, chunks: list[Chunk]) -> None:
        self._note_first_steps(chunks)
        if not self._compute(chunks):
            # One may be at fault, or together they were too large for the memory.
            for chunk in chunks:
                self._compute([chunk])

    def _compute(self, chunks: list[Chunk]) -> bool:
        """False if several failed together, and none has been blamed."""
        jobs = [self._jobs[chunk.sequence] for chunk in chunks if chunk.reaches_the_end]
        try:
            logits = run_step(self._model, chunks, lambda sequence: self._jobs[sequence].rows)
            outcomes = {} if logits is None else self._sample(jobs, logits)
        except Exception as error:
            devices.check_usable(self._model.ops.device)
            if len(chunks) > 1:
                log.warning("A step of %d requests failed, so each runs alone", len(chunks))
                return False
            self._fail(self._jobs[chunks[0].sequence], error)
            return True
        finally:
            self.progress.tick()
        for chunk in chunks:
            self.scheduler.commit(chunk)
        for job, outcome in outcomes.items():
            if isinstance(outcome, cpu.NotFinite):
                # A masked NaN still spoils the earlier rows of its chunk, which others may share.
                self.scheduler.pool.withdraw(job.sequence.blocks)
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                self._extend(job, outcome)
            except Exception as error:
                self._fail(job, error)
        return True

    def _sample(
        self, jobs: list[RequestState], logits: Tensor
    ) -> dict[RequestState, GeneratedToken | Exception]:
        draws, failures = [], {}
        for job in jobs:
            try:
                allowed = job.grammar.allowed() if job.grammar else None
            except Exception as error:
                allowed, failures[job] = None, error
            draws.append(cpu.Draw(job.sampling, job.request.choice, job.sequence, allowed))
        return {**dict(zip(jobs, self._sample_all(logits, draws), strict=True)), **failures}

    def _note_first_steps(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            job = self._jobs[chunk.sequence]
            if job.stages.now not in ("prefill", "decode"):
                left = chunk.sequence.pending
                tokens = {"tandem.cached_tokens": chunk.start, "tandem.computed_tokens": left}
                job.stages.enter("prefill", tokens)
            if job.first_step_at is None:
                job.first_step_at = time.perf_counter()
                job.cached_tokens = min(chunk.start, len(chunk.sequence.prompt))

    def _extend(self, job: RequestState, token: GeneratedToken) -> None:
        sequence, was_alone = job.sequence, job.sequence.is_alone
        sequence.token_ids.append(token.token_id)
        self.generated_tokens += 1
        response = GenerateResponse(tokens=[token], is_alone=sequence.is_alone)
        if token.token_id in job.stop_token_ids:
            response.finish_reason = FINISH_REASON_STOP
        elif sequence.answer_length >= job.sampling.max_tokens:
            response.finish_reason = FINISH_REASON_LENGTH
        elif job.grammar:
            job.grammar.advance([token.token_id])
        # A trial's tokens show how far it came before a crash.
        can_wait = job.stages.now == "decode" and not (was_alone or response.finish_reason)
        if not response.finish_reason:
            job.stages.enter("decode")
        self._outbox.put(partial(job.output.put_nowait, response), can_wait=can_wait)
        if response.finish_reason:
            job.stages.end()
            self._drop(job)
        elif was_alone and not sequence.is_alone:
            self._outbox.put(job.trial_ended.set)


def _deliver(calls: list[Call]) -> None:
    for call in calls:
        call()
