"""Records the machine's versions, chooses the sizes for its GPU, and writes the checkpoints."""

import json
import os
import platform
import time
from dataclasses import asdict

import torch
import transformers
import triton

from benchmarks.gpu_report import plan, sizes
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.models import checkpoints, shapes
from tandem_compute.devices import Hardware
from tandem_core import __version__


def main(run: Run) -> None:
    libraries = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, triton, transformers))
    versions = f"Tandem {__version__}, Python {platform.python_version()}, {libraries}"
    run.facts({"Versions": versions, "CPU cores": os.cpu_count()})
    if not (run.is_dry_run or torch.cuda.is_available()):
        run.check(
            f"The report needs a GPU, and torch {torch.__version__} sees none",
            False,
            "Check nvidia-smi, and that torch is a CUDA build. To try it on a CPU, add --rehearse.",
        )
        return
    chosen = sizes.DRY_RUN if run.is_dry_run else _sizes_for_gpu(run)
    run.options.sizes_file.write_text(json.dumps(asdict(chosen)))
    if run.options.is_deterministic:
        run.facts({"Timed with": "--deterministic"})
    for model in run.options.models:
        with run.part(f"The checkpoint {model} is written"):
            _write(run, model)


def _sizes_for_gpu(run: Run) -> sizes.Sizes:
    free, total = torch.cuda.mem_get_info()
    chosen = sizes.for_gpu(free / 1e9, Hardware.choose(run.device, "auto").dtype)
    run.facts(
        {
            "GPU": f"{torch.cuda.get_device_name()} with {total / 1e9:.0f} GB, in {chosen.dtype}",
            plan.GPU_MEMORY: round(free / 1e9, 1),
            "Timed batches": ", ".join(map(str, chosen.timed_batches)),
        }
    )
    return chosen


def _write(run: Run, model: str) -> None:
    shape = shapes.small(model) if run.is_dry_run else shapes.real(model, run.sizes.layers)
    started_at = time.perf_counter()
    size = checkpoints.write(shape, run.options.folder_of(model))
    layers, seconds = shape.text["num_hidden_layers"], time.perf_counter() - started_at
    run.row("Checkpoint", model, {"Layers": layers, "MB": round(size / 1e6, 1)})
    run.timed_row("Checkpoint", model, {"Written in, s": seconds})
