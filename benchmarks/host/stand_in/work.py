"""Gives the stand-in a tier's work and its results, and counts what the work costs the host.

Only this file knows Tandem's internals: `StoredTensor.mapped`, `Transformer.forward` and `Batch`.
"""

import json
import threading
from collections import Counter
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.host import floors
from benchmarks.host.stand_in import cuda, tensors, transfers
from benchmarks.host.stand_in.device import DEVICE
from benchmarks.host.words import FIRST_WORD_ID


class Work:
    def __init__(self, model: Path) -> None:
        self._config = json.loads((model / "config.json").read_text())
        self._counts: Counter[str] = Counter()
        cuda.install()
        transfers.install(self._fill)
        _skip_reading_weights()

    def counters(self) -> dict[str, float]:
        return dict(self._counts) | {
            "process_s": DEVICE.process_cpu_s(),
            "overhead_s": sum(list(DEVICE.overhead_s.values())),
            "clock_s": DEVICE.now(),
            "busy_s": DEVICE.busy_s(),
        }

    def _fill(self, result: Tensor) -> None:
        """Every check passes: flags are true, counts of faults are 0, and floats are finite."""
        result.fill_(-1 if result.is_floating_point() else result.dtype == torch.bool)


class EncoderWork(Work):
    """A tower call ends when rows of the language model's width are copied to the host."""

    def _fill(self, result: Tensor) -> None:
        began_s = DEVICE.process_cpu_s()
        super()._fill(result)
        width = self._config["hidden_size"]
        if result.nbytes >= 2 * width:
            rows = result.nbytes // (2 * width)
            DEVICE.run(floors.tower_s(rows))
            self._counts["embedding_bytes"] += result.nbytes
            self._counts["process_at_output_s"] = began_s


class DecoderWork(Work):
    def __init__(self, model: Path, extra_s: float) -> None:
        """Each step burns `extra_s` of CPU time before its first launch, to test the accounting."""
        super().__init__(model)
        self._random = np.random.default_rng(0)
        self._engine: threading.Thread | None = None
        self._step_ended_s = 0.0
        transformer = import_module("tandem_decoder.model.transformer").Transformer
        forward = transformer.forward

        def timed_forward(model: Any, x: Tensor, batch: Any, *rest: Any, **options: Any) -> Tensor:
            began_s = DEVICE.thread_cpu_s()
            while DEVICE.thread_cpu_s() < began_s + extra_s:
                pass
            DEVICE.launches.clear()
            result = forward(model, x, batch, *rest, **options)
            ended_s = DEVICE.thread_cpu_s()
            with DEVICE.overhead():
                self._end_step(batch, began_s, ended_s)
            return result

        transformer.forward = timed_forward

    def counters(self) -> dict[str, float]:
        counters = super().counters()
        if self._engine:
            with suppress(OSError):  # Only Linux reports how long a thread has waited for a core.
                stats = Path(f"/proc/self/task/{self._engine.native_id}/schedstat").read_text()
                counters["engine_starved_s"] = int(stats.split()[1]) / 1e9
        return counters

    def _end_step(self, batch: Any, began_s: float, ended_s: float) -> None:
        """A step is charged the engine's CPU time since the last step's forward pass."""
        rows = np.array(batch.row_counts)
        contexts = batch.visible.numpy()[rows.cumsum() - 1]
        kind = "prefill" if rows.max() > 1 else "decode"
        counts = {
            "steps": 1,
            "rows": int(rows.sum()),
            "context": int(contexts.sum()),
            "launches": len(DEVICE.launches),
            "forward_s": ended_s - began_s,
            "engine_s": ended_s - self._step_ended_s,
        }
        if self._engine is threading.current_thread():
            # A new Counter, so that another thread never reads half of a step's counts.
            self._counts = self._counts + Counter({f"{kind}_{n}": counts[n] for n in counts})
        self._engine, self._step_ended_s = threading.current_thread(), ended_s
        DEVICE.run(floors.step_s(rows, contexts))

    def _fill(self, result: Tensor) -> None:
        if result.dtype in (torch.int32, torch.int64):
            words = self._random.integers(FIRST_WORD_ID, self._config["vocab_size"], result.shape)
            result.numpy()[...] = words
        else:
            super()._fill(result)


def _skip_reading_weights() -> None:
    try:
        files = import_module("tandem_compute.loading.tensor_files")
    except ModuleNotFoundError:
        files = import_module("tandem_compute.tensor_files")  # Its name in release 0.1.0.
    files.StoredTensor.mapped = lambda stored: torch.empty(
        stored.shape, dtype=stored.dtype, device=tensors.CUDA
    )
