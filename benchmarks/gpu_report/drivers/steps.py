"""A decoder's first layers in this process, and dummy steps for them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.gpu_report.job import Run
from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Extent, Ops
from tandem_compute.ranks import Ranks
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.worker.runner import execute
from tests.support.models.random_decoders import plan_of


class Steps:
    """One long prompt. Each other sequence shares a prefix of it, and has one block of its own."""

    def __init__(self, run: Run, ops: Ops, layers: int) -> None:
        """`layers` does not count the dense layers at the start of a mixture-of-experts model."""
        self._sizes = run.sizes
        weights = Weights(Checkpoint(run.checkpoint), run.sizes.dtype)
        arch = architecture_of(weights)
        layers += arch.mixture.dense_layers if arch.mixture else 0
        self.model = Transformer(
            replace(arch, layers=min(layers, arch.layers)), weights, ops, Ranks()
        )
        self._prompt_blocks = math.ceil(run.sizes.context / BLOCK_TOKENS)
        # Shuffled, because a server's blocks are not in order either.
        count = self._prompt_blocks + max(run.sizes.checked_batches)
        self._blocks = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()

    def compute_prompt(self, cache_dtype: torch.dtype) -> None:
        """Prefills the prompt into a new KV cache."""
        self.model.allocate_cache(len(self._blocks), cache_dtype)
        context, budget = self._sizes.context, self._sizes.step_tokens
        for start in range(0, context, budget):
            self.run([self.of_prompt(start, min(start + budget, context))])

    def of_prompt(self, start: int, end: int) -> Extent:
        return Extent(start, end, self._blocks[: self._prompt_blocks])

    def decodes(self, count: int, generated: int = 0) -> list[Extent]:
        """Decodes at varied context lengths. Each sequence's earlier tokens must be computed."""
        whole_blocks, extents = self._sizes.context // BLOCK_TOKENS, []
        for number in range(count):
            shared = whole_blocks - number * 37 % (whole_blocks + 1)
            start = shared * BLOCK_TOKENS + generated
            blocks = [*self._blocks[:shared], self._blocks[self._prompt_blocks + number]]
            extents.append(Extent(start, start + 1, blocks))
        return extents

    def run(self, extents: list[Extent]) -> Tensor:
        """The logits of each extent's last token."""
        return execute(self.model, plan_of(extents, self.model.arch.vocabulary), [])
