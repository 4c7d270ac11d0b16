"""The decoder's loader and engine. The caller runs each step, in place of the engine's thread."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from benchmarks.common.bare_engine import decoder_settings
from benchmarks.gpu_report.job import Run
from tandem_compute.ranks import Ranks
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.runtime.deadlines import NEVER
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1.decoder_pb2 import GenerateRequest, PromptSegment, TokenRun
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.engine.stages import Stages
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.service.validation import CheckedRequest
from tandem_decoder.worker.loading import Loader

_SPARE_TOKENS = 4 * BLOCK_TOKENS  # For each answer to grow by.


class SteppedEngine(Engine):
    def __init__(self, run: Run) -> None:
        sizes, most = run.sizes, max(run.sizes.timed_batches)
        longest = sizes.context + _SPARE_TOKENS
        flags = [f"--device={run.device}", "--kernels=triton", f"--max-model-len={longest}"]
        flags += [f"--max-num-seqs={most}", f"--max-num-batched-tokens={sizes.step_tokens}"]
        if run.options.is_deterministic:
            flags.append("--deterministic")
        settings = decoder_settings(run.checkpoint, *flags)
        # Only what is needed, so that the GPU has room for timing attention afterwards.
        tokens = most * (longest + 2 * BLOCK_TOKENS)
        token_bytes = Loader(settings, Ranks(), Ranks()).needs.token_bytes
        loader = Loader(replace(settings, kv_cache_gb=tokens * token_bytes / 1e9), Ranks(), Ranks())
        self.model, blocks = loader.load(Ranks())
        for cache in self.model._caches:  # `decoding` reads blocks that no step has written.
            cache.keys.normal_()
            cache.values.normal_()
        scheduler = Scheduler(BlockPool(blocks), loader.step_tokens, most)
        super().__init__(self.model, scheduler, settings.stream_interval)
        self._numbers = itertools.count()

    def step(self) -> None:
        self._step(self._schedule())
        for call in self._outbox.take():
            call()

    def prefill(self, tokens: int) -> None:
        job = self._add(tokens, Sampling(temperature=0, max_tokens=1))
        while self.scheduler.has_work:
            self.step()
        _raise_any_error(job)

    @contextmanager
    def decoding(self, batch: int, context: int, sampling: Sampling) -> Iterator[None]:
        """Within it, each step decodes `batch` sequences."""
        long_answer = Sampling(max_tokens=_SPARE_TOKENS)
        long_answer.MergeFrom(sampling)
        jobs = [self._add(context, long_answer) for _ in range(batch)]
        try:
            # The prompts are marked as computed. Computing them would take most of the job's time.
            while any(job.sequence.pending > 1 for job in jobs):
                for chunk in self._schedule():
                    self.scheduler.commit(replace(chunk, end=min(chunk.end, context - 1)))
            yield
            for job in jobs:
                _raise_any_error(job)
            if len(self.scheduler.running) != batch:
                raise RuntimeError(f"Only {len(self.scheduler.running)} sequences were running.")
        finally:
            for job in jobs:
                self._drop(job)

    def _add(self, tokens: int, sampling: Sampling) -> RequestState:
        token_ids = torch.randint(self.model.arch.vocabulary, (tokens,)).tolist()
        prompt = Prompt.of([PromptSegment(tokens=TokenRun(token_ids=token_ids))])
        checked = CheckedRequest(prompt, {}, namespace=str(next(self._numbers)).encode())
        job = RequestState(
            GenerateRequest(sampling=sampling), checked, NEVER, Stages(TraceSpan.of_caller(None))
        )
        self._accept(job)
        return job


def _raise_any_error(job: RequestState) -> None:
    """The engine hands a failed step's error to the request, and does not raise it."""
    while not job.output.empty():
        if isinstance(output := job.output.get_nowait(), Exception):
            raise output
