"""Loads a job's tower as an encoder does, and makes pixels for it."""

import numpy as np

from benchmarks.gpu_report.job import Run
from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Ops
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.preprocessing import Pixels
from tandem_encoder.tower import loading
from tandem_encoder.tower.runner import Runner


def load(run: Run, ops: Ops, dtype: str) -> Runner:
    checkpoint, hardware = Checkpoint(run.checkpoint), Hardware.choose(run.device, dtype)
    family, weights = family_of(checkpoint), Weights(checkpoint, dtype)
    return loading.load_tower(family, weights, hardware, ops, cache_bytes=0, deterministic=False)


def noise(size: tuple[int, int], frames: int = 1) -> Pixels:
    width, height = size
    return np.random.default_rng(0).integers(256, size=(frames, height, width, 3), dtype=np.uint8)
