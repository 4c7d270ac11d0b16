"""Which GPUs each replica of `tandem serve` gets, and how much of them."""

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

# On each of an encoder's cards, beside its weights: CUDA's context and a call's activations.
ENCODER_WORKING_BYTES = 2.5 * GB

Settings = Mapping[str, Any]
Placement = dict[str, list[dict[str, Any]]]  # By tier, the flags that each replica has of its own.


@dataclass(frozen=True, slots=True)
class Machine:
    cards: Sequence[int] = ()  # Each visible GPU's bytes.
    dtype: str = "auto"
    tower_bytes: int = 0

    @classmethod
    def look(cls, checkpoint: Checkpoint, settings: Settings) -> Self:
        if all(_device_flag(tier, settings) == "cpu" for tier in ("encoder", "decoder")):
            return cls()
        try:
            ctypes.CDLL("libcuda.so.1")  # Without a driver, the launcher is spared torch.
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
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return cls(
            [card.total_memory for card in cards],
            weights.dtype_name,
            sum(map(math.prod, tower)) * weights.dtype.itemsize,
        )


def place(machine: Machine, settings: Settings) -> Placement:
    """Decoders get cards first. Encoders get those that are left, or else share the decoders'."""
    counts = {tier: settings.get(f"{tier}s", 1) for tier in ("encoder", "decoder")}
    if not machine.cards:
        return {tier: [{"device": _device_flag(tier, settings)}] * n for tier, n in counts.items()}
    share = settings.get("gpu_memory_utilization") or flags.GPU_SHARE.default
    room = [share * size for size in machine.cards]
    decoders = _decoder_cards(machine, settings, counts["decoder"])
    encoders = _encoder_cards(machine, settings, counts["encoder"], decoders, min(room))
    for cards in encoders:
        for card in cards:
            room[card] -= machine.tower_bytes / len(cards) + ENCODER_WORKING_BYTES
    sharers = Counter(card for cards in decoders for card in cards)
    if full := [card for card in sharers if room[card] <= 0]:
        raise StartupError(
            f"With a tower of {machine.tower_bytes / GB:.1f} GB, the encoders leave the decoder no "
            f"room on cuda:{full[0]}. Move them with --encoder-devices, run fewer, or use "
            "--device cpu."
        )

    def own(cards: list[int]) -> dict[str, Any]:
        device = ",".join(f"cuda:{card}" for card in cards) or "cpu"
        return {"device": device, "dtype": machine.dtype}

    def decoders_own(cards: list[int]) -> dict[str, Any]:
        shares = [room[card] / sharers[card] / machine.cards[card] for card in cards]
        return own(cards) | {"gpu_memory_utilization": min(share, *shares, 1)}

    return {"encoder": list(map(own, encoders)), "decoder": list(map(decoders_own, decoders))}


def _decoder_cards(machine: Machine, settings: Settings, count: int) -> list[list[int]]:
    ranks = settings.get("tensor_parallel_size") or 1
    cards = _candidates("decoder", machine, settings)
    if not _is_named("decoder", settings) and _is_named("encoder", settings):
        others = [card for card in cards if card not in _candidates("encoder", machine, settings)]
        cards = others if len(others) >= ranks else cards
    if 0 < len(cards) < ranks:
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs {ranks} GPUs, and the decoder has {len(cards)}."
        )
    if settings.get("decoder_devices") and _is_named("decoder", settings):
        _check_all_used("decoder", cards, count * ranks, "--tensor-parallel-size or --decoders")
    return _dealt(cards, ranks, count)


def _encoder_cards(
    machine: Machine, settings: Settings, count: int, decoders: list[list[int]], card_room: float
) -> list[list[int]]:
    cards = _candidates("encoder", machine, settings)
    if settings.get("encoder_devices") and _is_named("encoder", settings):
        each = max(1, len(cards) // count)
        _check_all_used("encoder", cards, count * each, "--encoders")
        return _dealt(cards, each, count)
    spare = [card for card in cards if all(card not in taken for taken in decoders)]
    needed = max(1, math.ceil(machine.tower_bytes / max(1, card_room - ENCODER_WORKING_BYTES)))
    if needed <= len(spare):
        return _dealt(spare, needed, count)
    # Spread as a decoder is, since its cache is only as large as its fullest card allows.
    return _dealt(cards, min(len(cards), max(needed, len(decoders[0]) + len(spare))), count)


def _device_flag(tier: str, settings: Settings) -> str:
    device = settings.get(f"{tier}_devices") or settings.get("device", "auto")
    return flags.device_for(device, settings.get("kernels", "auto"))


def _is_named(tier: str, settings: Settings) -> bool:
    return ":" in _device_flag(tier, settings)


def _candidates(tier: str, machine: Machine, settings: Settings) -> list[int]:
    flag, visible = _device_flag(tier, settings), len(machine.cards)
    if not _is_named(tier, settings):
        return [] if flag == "cpu" else list(range(visible))
    cards = [int(name.removeprefix("cuda:")) for name in flag.split(",")]
    if max(cards) >= visible:
        raise StartupError(
            f"The {tier} is given cuda:{max(cards)}, but only {visible} GPU(s) can be seen. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return cards


def _check_all_used(tier: str, cards: list[int], used: int, remedy: str) -> None:
    if used < len(cards):
        raise StartupError(
            f"--{tier}-devices names {len(cards)} GPUs, and only {used} would be used. "
            f"Name fewer, or change {remedy}."
        )


def _dealt(cards: list[int], each: int, count: int) -> list[list[int]]:
    upcoming = cycle(cards)
    return [list(islice(upcoming, each)) for _ in range(count)]
