"""Ranks connected through torch.distributed, which live and die together."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from tandem_compute.ranks import Ranks

LOST_RANK_STATUS = 71
_MEETING_TIMEOUT = timedelta(minutes=10)
# Ranks wait for the next step however long it takes. It is the heartbeat that has a deadline.
_FOREVER = timedelta(days=3650)
_BEATS_PER_TIMEOUT = 10
# For word of an orderly stop to reach a rank that has already seen another go.
_STOP_NOTICE_S = 0.3

log = logging.getLogger(__name__)


class Fate:
    """Ends this process as soon as another of its group is lost. The gateway then fails over."""

    def __init__(self) -> None:
        self.is_stopping = threading.Event()

    def lose(self, reason: str) -> None:
        if not self.is_stopping.wait(_STOP_NOTICE_S):
            log.critical("%s, so all ranks stop", reason)
            os._exit(LOST_RANK_STATUS)


@dataclass(frozen=True, kw_only=True)
class ConnectedRanks(Ranks):
    control: Any = field(repr=False)  # gloo, for what lies on the host.
    data: Any = field(repr=False)  # NCCL on GPUs.
    deterministic: bool

    def sum(self, x: Tensor) -> Tensor:
        if not self.deterministic:
            distributed.all_reduce(x, group=self.data)
            return x
        # An all-reduce picks its order of adding by a tensor's size and a value's place in it.
        total, *others = self._gathered(x)
        for part in others:
            total += part
        return total

    def joined(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._gathered(functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def least(self, count: int) -> int:
        counts = torch.tensor([count])
        distributed.all_reduce(counts, distributed.ReduceOp.MIN, self.control)
        return int(counts)

    def share(self, message: bytes = b"") -> bytes:
        size = torch.tensor([len(message)])
        distributed.broadcast(size, 0, self.control)
        if buffer := bytearray(message or int(size)):
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self.control)
        return bytes(buffer)

    def _gathered(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape).unbind())
        distributed.all_gather(parts, x.contiguous(), self.data)
        return parts


@contextmanager
def connected(
    ranks: Ranks,
    meeting_place: str,
    device: torch.device,
    fate: Fate,
    *,
    silence_s: float,
    deterministic: bool,
) -> Iterator[Ranks]:
    """`meeting_place` is an init_method of torch.distributed."""
    distributed.init_process_group(
        "gloo", meeting_place, _MEETING_TIMEOUT, world_size=ranks.size, rank=ranks.rank
    )
    control = distributed.new_group(timeout=_FOREVER)
    is_gpu = device.type == "cuda"
    data = distributed.new_group(backend="nccl") if is_gpu else control
    distributed.barrier()
    pulse = distributed.new_group(timeout=timedelta(seconds=silence_s))
    beating = pulse, fate, silence_s
    heart = threading.Thread(target=_beat, args=beating, name="heartbeat", daemon=True)
    heart.start()
    # CPUs always give results that do not depend on the batch.
    ordered = deterministic or not is_gpu
    yield ConnectedRanks(ranks.rank, ranks.size, control=control, data=data, deterministic=ordered)
    fate.is_stopping.set()
    heart.join()
    if not is_gpu:  # NCCL would wait for ranks that have gone, and for its CUDA graphs to go.
        distributed.destroy_process_group()


def _beat(pulse: Any, fate: Fate, silence_s: float) -> None:
    while not fate.is_stopping.is_set():
        began_at = time.monotonic()
        try:
            distributed.all_reduce(torch.zeros(1), group=pulse)
        except RuntimeError as error:
            log.debug("The heartbeat failed: %s", error)
            is_silent = time.monotonic() - began_at >= silence_s
            frozen = f"A rank was silent for {silence_s:g} s (--replica-timeout)"
            fate.lose(frozen if is_silent else "A rank has died")
        fate.is_stopping.wait(silence_s / _BEATS_PER_TIMEOUT)
