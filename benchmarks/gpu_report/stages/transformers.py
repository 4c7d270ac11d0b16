"""Times the speed table's work in transformers, in this process and with torch's attention."""

import torch

from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.measuring import speed_table, timing
from tandem.verify import models
from tandem_core.model.checkpoint import Checkpoint


@torch.inference_mode()
def main(run: Run) -> None:
    sizes = run.sizes
    # cuDNN would stop to make a plan for each new length, and so in every decode step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = models.load(Checkpoint(run.checkpoint), getattr(torch, sizes.dtype)).to(run.device)
    prompt = torch.randint(256, (1, sizes.context), device=run.device)

    def record(name: str, work, repeats: int) -> None:
        cells = {"transformers, ms": 1e3 * timing.median_s(run, work, repeats)}
        run.timed_row(speed_table.TITLE, name, cells)

    def prefill():
        return model(input_ids=prompt, use_cache=True, logits_to_keep=1)

    with run.part(speed_table.PREFILL):
        record(speed_table.PREFILL, prefill, sizes.repeats)
    with run.part(speed_table.TOWER):
        record(speed_table.TOWER, _tower(run, model), sizes.repeats)
    for batch in sizes.timed_batches:
        with run.part(name := speed_table.decode(batch)):
            record(name, _decoding(model, prefill(), batch), 2 * sizes.repeats)
        torch.cuda.empty_cache()


def _tower(run: Run, model):
    vision = model.config.vision_config
    columns, rows = (side // vision.patch_size for side in run.sizes.photo)
    values = 3 * vision.temporal_patch_size * vision.patch_size**2
    patches = torch.randn(rows * columns, values, dtype=model.dtype, device=run.device)
    grid = torch.tensor([[1, rows, columns]], device=run.device)
    return lambda: model.model.visual(patches, grid)


def _decoding(model, prefilled, batch: int):
    """Returns a decode step. Each sequence gets a copy of one prompt's KV cache, to save time."""
    name = "cache" if "cache" in prefilled else "past_key_values"  # It varies by version.
    cache = prefilled[name]
    cache.batch_repeat_interleave(batch)
    tokens = prefilled.logits.argmax(-1).repeat(batch, 1)

    def step() -> None:
        tokens.copy_(model(input_ids=tokens, **{name: cache}).logits.argmax(-1))

    return step
