"""Decides which GPUs each replica of `tandem serve` gets, and how much of their memory."""

import ctypes
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

from tandem import flags
from tandem_core.contract import GB
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.settings import MemorySettings

# What an encoder needs on each GPU besides its weights: the CUDA context and activations.
ENCODER_WORKING_BYTES = 2.5 * GB

Settings = Mapping[str, Any]
Placement = dict[str, list[dict[str, Any]]]  # For each tier, each replica's own flag values.


@dataclass(frozen=True, slots=True)
class Machine:
    gpu_bytes: Sequence[int] = ()  # The memory of each visible GPU.
    dtype: str = "auto"
    tower_bytes: int = 0

    @classmethod
    def detect(cls, checkpoint: Checkpoint, settings: Settings) -> Self:
        if all(_device_flag(tier, settings) == "cpu" for tier in ("encoder", "decoder")):
            return cls()
        try:
            ctypes.CDLL("libcuda.so.1")  # Without a driver, skip the slow import of torch.
        except OSError:
            return cls()
        import torch

        from tandem_compute.devices import Hardware
        from tandem_compute.loading.dry_run import tier_of
        from tandem_compute.loading.weights import Weights

        hardware = Hardware.choose("auto", "auto")
        if not hardware.is_gpu:
            return cls()
        asked = settings.get("dtype", "auto")
        weights = Weights(checkpoint, hardware.dtype if asked == "auto" else asked)
        tower = [t.shape for name, t in weights.stored.items() if tier_of(name) == "encoder"]
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return cls(
            [gpu.total_memory for gpu in gpus],
            weights.dtype_name,
            sum(map(math.prod, tower)) * weights.dtype.itemsize,
        )


def place(machine: Machine, settings: Settings) -> Placement:
    """Decoders get GPUs first. Encoders get the remaining GPUs, or else share the decoders'."""
    counts = {tier: settings.get(f"{tier}s", 1) for tier in ("encoder", "decoder")}
    if not machine.gpu_bytes:
        return {
            tier: [{"device": _device_flag(tier, settings)} for _ in range(count)]
            for tier, count in counts.items()
        }
    share = settings.get("gpu_memory_utilization") or MemorySettings.gpu_memory_utilization
    free_bytes = [share * size for size in machine.gpu_bytes]
    decoders = _decoder_gpus(machine, settings, counts["decoder"])
    encoders = _encoder_gpus(machine, settings, counts["encoder"], decoders, min(free_bytes))
    for gpus in encoders:
        for gpu in gpus:
            free_bytes[gpu] -= machine.tower_bytes / len(gpus) + ENCODER_WORKING_BYTES
    decoders_on = Counter(gpu for gpus in decoders for gpu in gpus)
    full = [gpu for gpu in decoders_on if free_bytes[gpu] <= 0]
    if full:
        raise StartupError(
            f"With a tower of {machine.tower_bytes / GB:.1f} GB, the encoders leave the decoder no "
            f"room on cuda:{full[0]}. Move them with --encoder-devices, run fewer, or use "
            "--device cpu."
        )

    def replica(gpus: list[int]) -> dict[str, Any]:
        device = ",".join(f"cuda:{gpu}" for gpu in gpus) or "cpu"
        return {"device": device, "dtype": machine.dtype}

    def decoder(gpus: list[int]) -> dict[str, Any]:
        shares = [free_bytes[gpu] / decoders_on[gpu] / machine.gpu_bytes[gpu] for gpu in gpus]
        return replica(gpus) | {"gpu_memory_utilization": min(share, *shares, 1)}

    return {"encoder": list(map(replica, encoders)), "decoder": list(map(decoder, decoders))}


def _decoder_gpus(machine: Machine, settings: Settings, count: int) -> list[list[int]]:
    ranks = settings.get("tensor_parallel_size") or 1
    gpus = _candidates("decoder", machine, settings)
    if not _has_numbered_gpus("decoder", settings) and _has_numbered_gpus("encoder", settings):
        others = [gpu for gpu in gpus if gpu not in _candidates("encoder", machine, settings)]
        if len(others) >= ranks:
            gpus = others
    if 0 < len(gpus) < ranks:
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs {ranks} GPUs, and the decoder has {len(gpus)}."
        )
    if settings.get("decoder_devices") and _has_numbered_gpus("decoder", settings):
        _check_all_used("decoder", gpus, count * ranks, "--tensor-parallel-size or --decoders")
    return _round_robin(gpus, ranks, count)


def _encoder_gpus(
    machine: Machine, settings: Settings, count: int, decoders: list[list[int]], free_bytes: float
) -> list[list[int]]:
    gpus = _candidates("encoder", machine, settings)
    if settings.get("encoder_devices") and _has_numbered_gpus("encoder", settings):
        per_replica = max(1, len(gpus) // count)
        _check_all_used("encoder", gpus, count * per_replica, "--encoders")
        return _round_robin(gpus, per_replica, count)
    unused = [gpu for gpu in gpus if all(gpu not in taken for taken in decoders)]
    needed = max(1, math.ceil(machine.tower_bytes / max(1, free_bytes - ENCODER_WORKING_BYTES)))
    if needed <= len(unused):
        return _round_robin(unused, needed, count)
    # Spread the tower over all of a decoder's GPUs, because the fullest one limits its KV cache.
    return _round_robin(gpus, min(len(gpus), max(needed, len(decoders[0]) + len(unused))), count)


def _device_flag(tier: str, settings: Settings) -> str:
    device = settings.get(f"{tier}_devices") or settings.get("device", "auto")
    return flags.device_for(device, settings.get("kernels", "auto"))


def _has_numbered_gpus(tier: str, settings: Settings) -> bool:
    """Whether the user has chosen the tier's GPUs by number, as in cuda:1."""
    return ":" in _device_flag(tier, settings)


def _candidates(tier: str, machine: Machine, settings: Settings) -> list[int]:
    flag, visible = _device_flag(tier, settings), len(machine.gpu_bytes)
    if not _has_numbered_gpus(tier, settings):
        return [] if flag == "cpu" else list(range(visible))
    gpus = [int(name.removeprefix("cuda:")) for name in flag.split(",")]
    if max(gpus) >= visible:
        raise StartupError(
            f"The {tier} is given cuda:{max(gpus)}, but only {visible} GPU(s) can be seen. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return gpus


def _check_all_used(tier: str, gpus: list[int], used: int, remedy: str) -> None:
    if used < len(gpus):
        raise StartupError(
            f"--{tier}-devices names {len(gpus)} GPUs, and only {used} would be used. "
            f"Name fewer, or change {remedy}."
        )


def _round_robin(gpus: list[int], per_replica: int, count: int) -> list[list[int]]:
    """Gives `per_replica` GPUs to each of `count` replicas. If GPUs run out, replicas share."""
    upcoming = cycle(gpus)
    return [list(islice(upcoming, per_replica)) for _ in range(count)]
