"""Loads the tower from a checkpoint. Memory is checked before any weights are read."""

import logging
from importlib.util import find_spec

import numpy as np
import torch

from tandem_compute import capacity, cpu
from tandem_compute.cpu_flags import cpu_has
from tandem_compute.devices import Hardware, set_current_device
from tandem_compute.loading.dry_run import dry_run_load
from tandem_compute.loading.weights import Weights
from tandem_compute.native.panels import Precision
from tandem_compute.ops import Ops
from tandem_compute.reference import ReferenceOps
from tandem_core.contract import GB
from tandem_core.errors import StartupError
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.base import Family
from tandem_encoder.families.common.modules import FusedOps
from tandem_encoder.media.types import Frame, MediaProbe
from tandem_encoder.tower.runner import GPURunner, Runner

# For the process and the activations of one call: pictures of a usual size, or a chain of
# reuse_still. planning/reuse.py limits a chain and its cache of masks to fit in this.
_WORKING_BYTES = 1 * GB
_MORE_GPUS = (
    "Spread it over more GPUs or name a freer one, as in --device cuda:0,cuda:1 for `tandem "
    "encoder` or --encoder-devices for `tandem serve`."
)

log = logging.getLogger(__name__)


def choose_ops(hardware: Hardware, kernels: str, threads: int | None, *, may_fuse: bool) -> Ops:
    if not hardware.is_gpu:
        # The tower is compute-bound, so int8 weights help only if the activations are int8 too.
        precision = Precision.INT8 if hardware.quantization else None
        kernels = "torch" if kernels == "triton" else kernels
        return cpu.choose_ops(kernels, threads, hardware.dtype, precision)
    if kernels not in ("auto", "triton", "torch"):
        raise StartupError(f"--kernels {kernels} runs on CPUs alone. Add --device cpu.")
    torch.set_num_threads(threads or cpu.default_threads())
    if not may_fuse or kernels == "torch":
        return ReferenceOps()
    if not find_spec("triton"):
        log.warning("The tower runs on torch's ops alone, because triton is not installed")
        return ReferenceOps()
    return FusedOps()


def load_tower(
    family: Family,
    weights: Weights,
    hardware: Hardware,
    ops: Ops,
    *,
    cache_bytes: int,
    deterministic: bool,
) -> Runner:
    devices = hardware.devices
    size = dry_run_load("encoder", weights, family.load_tower).bytes
    if weights.quantization:
        size //= 2  # Linear layers are nearly all of a tower.
        _warn_if_int8_is_not_faster(ops.name)
    if hardware.is_gpu:
        runner = _load_on_gpus(family, weights, hardware, ops, size, deterministic)
    else:
        _check_host_memory(size, cache_bytes)
        runner = Runner(family.load_tower(weights, ops), weights.dtype)
    cpu.keep_freed_memory()
    log.info(
        "Memory: the tower's weights take %.2f GB on %s, and stored embeddings up to %.2f GB "
        "(--embedding-cache-gb)",
        size / GB,
        " and ".join(map(str, devices)),
        cache_bytes / GB,
    )
    return runner


def _warn_if_int8_is_not_faster(kernels: str) -> None:
    if kernels != "avx512_vnni":
        log.warning(
            "--quantization int8 makes the tower smaller and less exact, but no faster: that "
            "needs a CPU with AVX-512 VNNI, and these are the %s kernels",
            kernels,
        )
    elif cpu_has("amx_bf16"):
        log.warning(
            "--quantization int8 keeps the tower off this CPU's matrix units, so it may be slower "
            "than in 16 bits"
        )


def _check_host_memory(size: int, cache_bytes: int) -> None:
    available = capacity.machine_bytes()
    if size + cache_bytes + _WORKING_BYTES > available:
        raise StartupError(
            f"The tower's weights take {size / GB:.2f} GB, stored embeddings up to "
            f"{cache_bytes / GB:.2f} GB and its work about {_WORKING_BYTES / GB:g} GB, but this "
            f"machine has {available / GB:.2f} GB. Lower --embedding-cache-gb, or use a GPU "
            "(--device, or --encoder-devices for `tandem serve`) or a larger machine."
        )


def _load_on_gpus(
    family: Family, weights: Weights, hardware: Hardware, ops: Ops, size: int, deterministic: bool
) -> Runner:
    devices = hardware.devices
    set_current_device(devices[0])
    share = size / len(devices)
    for device in devices:
        free = capacity.gpu_bytes_left(device, 1)
        if share + _WORKING_BYTES > free:
            raise StartupError(
                f"The tower needs {share / GB:.2f} GB on {device} for weights and about "
                f"{_WORKING_BYTES / GB:g} GB to work in, but {free / GB:.2f} GB are free. "
                + _MORE_GPUS
            )
    try:
        tower = family.load_tower(weights, ops, devices)
        runner = GPURunner(tower, weights.dtype, devices, deterministic=deterministic)
        warm_up(family, runner)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The tower ran out of GPU memory while starting. {_MORE_GPUS}"
        ) from error
    return runner


def warm_up(family: Family, runner: Runner) -> None:
    """Runs a full-size call, to fail early and to take GPU memory before other processes do."""
    picture = MediaProbe("image", 448, 448, None, (Frame(0, 0.0),))
    candidates = family.resolution_candidates(picture, MediaOptions(detail=DETAIL_LOW))
    width, height = candidates[0].build_layout().sizes[-1]
    runner([np.zeros((1, height, width, 3), np.uint8)] * runner.units_per_call((width, height)))
