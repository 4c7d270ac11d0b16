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
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import RequestInputs, RequestState
from tandem_decoder.engine.stages import Stages
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.worker.loading import Loader

_MAX_OUTPUT_TOKENS = 4 * BLOCK_TOKENS


class SteppedEngine(Engine):
    def __init__(self, run: Run) -> None:
        sizes, max_batch = run.sizes, max(run.sizes.timed_batches)
        longest = sizes.context + _MAX_OUTPUT_TOKENS
        flags = [f"--device={run.device}", "--kernels=triton", f"--max-model-len={longest}"]
        flags += [f"--max-num-seqs={max_batch}", f"--max-num-batched-tokens={sizes.step_tokens}"]
        if run.options.is_deterministic:
            flags.append("--deterministic")
        settings = decoder_settings(run.checkpoint, *flags)
        # The KV cache is as small as possible, to leave room for timing attention afterwards.
        tokens = max_batch * (longest + 2 * BLOCK_TOKENS)
        token_bytes = Loader(settings, Ranks(), Ranks()).needs.token_bytes
        loader = Loader(replace(settings, kv_cache_gb=tokens * token_bytes / 1e9), Ranks(), Ranks())
        self.model, blocks = loader.load(Ranks())
        for cache in self.model._caches:  # `decoding` reads blocks that no step has written.
            cache.keys.normal_()
            cache.values.normal_()
        scheduler = Scheduler(BlockPool(blocks), loader.token_budget, max_batch)
        super().__init__(self.model, scheduler, settings.stream_interval)
        self._numbers = itertools.count()

    def step(self) -> None:
        self._step()

    def prefill(self, tokens: int) -> None:
        request = self._add_random(tokens, Sampling(temperature=0, max_tokens=1))
        while self._has_work or self._outbox:
            self.step()
        _raise_any_error(request)

    @contextmanager
    def decoding(self, batch: int, context: int, sampling: Sampling) -> Iterator[None]:
        """Inside the block, each step decodes `batch` sequences."""
        long_answer = Sampling(max_tokens=_MAX_OUTPUT_TOKENS)
        long_answer.MergeFrom(sampling)
        requests = [self._add_random(context, long_answer) for _ in range(batch)]
        try:
            # The prompts are marked as computed. Computing them would take most of the run's time.
            while any(request.sequence.num_pending_tokens > 1 for request in requests):
                for chunk in self._schedule():
                    chunk.sequence.num_computed_tokens = min(chunk.end, context - 1)
            yield
            self._commit()
            self._flush_outbox([])
            for request in requests:
                _raise_any_error(request)
            if len(self.scheduler.running) != batch:
                raise RuntimeError(f"Only {len(self.scheduler.running)} sequences were running.")
        finally:
            for request in requests:
                self._remove(request)

    def _add_random(self, tokens: int, sampling: Sampling) -> RequestState:
        token_ids = torch.randint(self.model.arch.vocabulary, (tokens,)).tolist()
        prompt = Prompt.of([PromptSegment(tokens=TokenRun(token_ids=token_ids))])
        inputs = RequestInputs(prompt, {}, str(next(self._numbers)).encode(), sampling)
        request = RequestState(inputs, Stages(TraceSpan.of_caller(None)))
        self._add(request)
        return request


def _raise_any_error(request: RequestState) -> None:
    """The engine hands a failed step's error to the request, and does not raise it."""
    while not request.outputs.empty():
        if isinstance(output := request.outputs.get_nowait(), Exception):
            raise output
