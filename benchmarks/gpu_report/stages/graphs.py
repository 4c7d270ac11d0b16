"""A replayed decode step must give the bits of the same step launched kernel by kernel."""

import torch
from torch import Tensor

from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.steps import Steps
from tandem_compute.gpu.batches import BUCKETS
from tandem_compute.gpu.graphs import GraphRunner, Step
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import Batch, Forward


@torch.inference_mode()
def main(run: Run) -> None:
    dtype = getattr(torch, run.sizes.dtype)
    ops = SwitchedOps(torch.device(run.device), dtype, deterministic=False)
    steps = Steps(run, ops, layers=1)
    steps.compute_prompt(dtype)

    def hidden_states(rows: int, generated: int, *, is_eager: bool) -> Tensor:
        """The output before the LM head, which is outside the graph and depends on the batch."""
        ops.is_eager = is_eager
        steps.run(steps.decodes(rows, generated))
        return ops.last_result

    # The largest first, as in a server, so that all graphs share memory as they do there.
    batches = sorted(run.sizes.checked_batches, reverse=True)
    gaps = {batch: [] for batch in batches}
    # The first round captures each graph. The second replays it on new inputs, after the others.
    for generated in (0, 1):
        for batch in batches:
            # The smallest batch that is padded to this one.
            fewest = 1 + max((size for size in BUCKETS if size < batch), default=0)
            replayed = [hidden_states(n, generated, is_eager=False) for n in (fewest, batch)]
            eager = hidden_states(batch, generated, is_eager=True)
            gaps[batch] += [(each - eager[: len(each)]).abs().max() for each in replayed]
    largest = {batch: float(torch.stack(gaps[batch]).max()) for batch in reversed(batches)}
    faults = [f"Batch {batch} differs by {gap:.1e}." for batch, gap in largest.items() if gap != 0]
    detail = (
        " ".join(faults) or f"Batches of {', '.join(map(str, largest))}, and smaller ones padded"
    )
    run.check("Graphs give the bits of eager steps", not faults, detail)


class SwitchedOps(TritonOps):
    is_eager = True
    last_result: Tensor

    def compile(self, forward: Forward) -> Forward:
        is_gpu = self.device.type == "cuda"
        replayed = (
            super().compile(forward) if is_gpu else GraphRunner(forward, _fake_capture, self.device)
        )

        def switched(x: Tensor, batch: Batch) -> Tensor:
            result = (forward if self.is_eager else replayed)(x, batch)
            self.last_result = result.clone()
            return result

        return switched


def _fake_capture(step: Step) -> Step:
    """Replaces CUDA graph capture on a CPU. Like a graph, it sees only the buffers of `step`."""
    return step
