"""Reading a checkpoint's tensors, one at a time, so that a tier loads only its own."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import StartupError

_PROGRESS_EVERY_S = 2.0

log = logging.getLogger(__name__)

T = TypeVar("T")


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._stored = checkpoint.tensors

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int) -> Tensor:
        stored = self._stored.get(name)
        if stored is None:
            raise StartupError(f"The model has no tensor named {name}.")
        if stored.shape != shape:
            raise StartupError(
                f"The model's {name} is {list(stored.shape)}, but its config implies {list(shape)}."
            )
        # Copied and closed at once: pages of a file that stays mapped count as this process's.
        with safe_open(stored.file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor.to(self.dtype, copy=True)


def with_progress(items: Sequence[T], what: str) -> Iterator[T]:
    """Logs whole lines, since a bar would be torn by the other tiers on the same terminal."""
    log.info("Loading %d %s", len(items), what)
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported > _PROGRESS_EVERY_S:
            log.info("Loaded %d of %d %s", done, len(items), what)
            reported = time.monotonic()
        yield item
