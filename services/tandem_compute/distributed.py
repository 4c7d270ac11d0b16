"""Tensor-parallel ranks over torch.distributed. If one rank is lost, all of them exit."""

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
_INIT_TIMEOUT = timedelta(minutes=10)
# An idle rank waits for the next step without a limit. Only the heartbeat has a real timeout.
_FOREVER = timedelta(days=3650)
_HEARTBEATS_PER_TIMEOUT = 10
# In a clean shutdown, a rank may see a peer exit before it is told to stop. It waits this long.
_SHUTDOWN_GRACE_S = 0.3

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ConnectedRanks(Ranks):
    control: Any = field(repr=False)  # A gloo group, for tensors on the host.
    data: Any = field(repr=False)  # A NCCL group on GPUs. On CPUs it is `control`.
    deterministic: bool

    def all_reduce(self, x: Tensor) -> Tensor:
        if not self.deterministic:
            distributed.all_reduce(x, group=self.data)
            return x
        # Sum in rank order. The order of all_reduce depends on the tensor's size and on a value's
        # position, so its result is not batch-invariant.
        first, *others = self._all_gather(x)
        total = first.float()
        for part in others:
            total += part
        return total.to(x.dtype)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._all_gather(functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def minimum(self, count: int) -> int:
        counts = torch.tensor([count])
        distributed.all_reduce(counts, distributed.ReduceOp.MIN, self.control)
        return int(counts)

    def broadcast(self, message: bytes = b"") -> bytes:
        size = torch.tensor([len(message)])
        distributed.broadcast(size, 0, self.control)
        buffer = bytearray(message) if message else bytearray(int(size))
        if buffer:
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self.control)
        return bytes(buffer)

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape).unbind())
        distributed.all_gather(parts, x.contiguous(), self.data)
        return parts


@dataclass
class RankGroup:
    """Connects this rank to the others. If one is lost, it exits, and the gateway fails over."""

    device: torch.device
    timeout_s: float  # A rank that is silent for this long counts as lost.
    deterministic: bool
    is_stopping: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def connected(self, ranks: Ranks, init_method: str) -> Iterator[Ranks]:
        rank, size = ranks.rank, ranks.size
        distributed.init_process_group(
            "gloo", init_method, _INIT_TIMEOUT, world_size=size, rank=rank
        )
        control = distributed.new_group(timeout=_FOREVER)
        is_gpu = self.device.type == "cuda"
        data = distributed.new_group(backend="nccl") if is_gpu else control
        distributed.barrier()
        group = distributed.new_group(timeout=timedelta(seconds=self.timeout_s))
        thread = threading.Thread(
            target=self._heartbeat, args=[group], name="heartbeat", daemon=True
        )
        thread.start()
        # On CPUs, results are always batch-invariant.
        deterministic = self.deterministic or not is_gpu
        yield ConnectedRanks(rank, size, control=control, data=data, deterministic=deterministic)
        self.is_stopping.set()
        thread.join()
        if not is_gpu:  # With NCCL this would hang on exited ranks, and on live CUDA graphs.
            distributed.destroy_process_group()

    def exit_on_lost_rank(self, reason: str) -> None:
        if not self.is_stopping.wait(_SHUTDOWN_GRACE_S):
            log.critical("%s, so all ranks stop", reason)
            os._exit(LOST_RANK_STATUS)

    def _heartbeat(self, heartbeat_group: Any) -> None:
        while not self.is_stopping.is_set():
            started_at = time.monotonic()
            try:
                distributed.all_reduce(torch.zeros(1), group=heartbeat_group)
            except RuntimeError as error:
                log.debug("The heartbeat failed: %s", error)
                reason = "A rank has died"
                if time.monotonic() - started_at >= self.timeout_s:
                    reason = f"A rank was silent for {self.timeout_s:g} s (--replica-timeout)"
                self.exit_on_lost_rank(reason)
            self.is_stopping.wait(self.timeout_s / _HEARTBEATS_PER_TIMEOUT)
