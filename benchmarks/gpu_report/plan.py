"""The stages, their jobs, and how much time and memory each job may take."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

# Leaves time within nine minutes to stop the last job and delete the checkpoints.
MINUTES = 8.7
# The checks may use this share of the time, so that a slow check leaves time for the timings.
SHARE_FOR_CHECKS = 0.6
GPU_MEMORY = "Free GPU memory, GB"

DENSE, DENSE_AWQ = "qwen2.5-vl-7b", "qwen2.5-vl-7b-awq"
SMALL_AWQ, EXPERTS = "qwen2-vl-2b-awq", "glm-4.5v"
CHECKPOINT_GIGABYTES = {DENSE: 17, DENSE_AWQ: 7, SMALL_AWQ: 3, EXPERTS: 15}
# On a smaller GPU the 7B models get fewer layers. GLM-4.5V has too few layers for that.
MIN_GPU_GIGABYTES = {EXPERTS: 40}

STAGES = {
    "kernels": "Each Triton kernel against torch in float32, by its worst row's relative error.",
    "gated_delta": "Qwen3.5's gated-delta layer against torch, in chunks and from CUDA graphs.",
    "graphs": "Steps from CUDA graphs against eager ones.",
    "tower": "The fused and the unfused tower against float32, by the worst row's relative error.",
    "serve": "`tandem serve` with images, a video and sampling, under `tandem verify`.",
    "deterministic": "The same answers alone and under load, with `--deterministic`.",
    "failover": "A decoder is killed in the middle of an answer.",
    "tests": "The tests in tests/gpu: tiny shapes, edge cases and every family's tower.",
    "speed": "Timings through the gateway, against the GPU's floors and transformers.",
    "profile": "The kernels that take the most time, the GPU's idle time, and each kernel switch.",
}


@dataclass(frozen=True)
class Job:
    """A part of a stage, which runs as one process."""

    stage: str
    model: str | None
    deadline_s: float
    # An estimate of its GPU memory. Jobs that are not timed run together while the GPU has room.
    gigabytes: float = 0
    program: str | None = None  # Its module in `stages`, if that differs from the stage's name.
    # Triton's interpreter is slow, so jobs that do not check kernels use torch in a dry run.
    dry_run_on_torch: bool = False

    @property
    def name(self) -> str:
        detail = self.program or self.model
        return f"{self.stage}:{detail}" if detail else self.stage

    @property
    def is_timed(self) -> bool:
        return self.stage in ("speed", "profile")


SETUP = Job("setup", None, 120)
JOBS = (
    Job("kernels", DENSE, 150, gigabytes=9),
    Job("kernels", SMALL_AWQ, 180, gigabytes=5),
    Job("kernels", EXPERTS, 180, gigabytes=26),
    Job("kernels", DENSE_AWQ, 180, gigabytes=8),
    Job("gated_delta", None, 90, gigabytes=3),
    Job("graphs", DENSE, 120, gigabytes=5),
    Job("graphs", SMALL_AWQ, 150, gigabytes=3),
    Job("graphs", EXPERTS, 150, gigabytes=10),
    Job("tower", DENSE, 90, gigabytes=7),
    Job("tower", SMALL_AWQ, 90, gigabytes=7),
    Job("tower", EXPERTS, 90, gigabytes=8),
    Job("serve", DENSE, 200, gigabytes=32),
    Job("serve", EXPERTS, 200, gigabytes=40, dry_run_on_torch=True),
    Job("serve", SMALL_AWQ, 200, gigabytes=13, dry_run_on_torch=True),
    Job("deterministic", DENSE, 150, gigabytes=24),
    Job("deterministic", EXPERTS, 150, gigabytes=21),
    Job("failover", SMALL_AWQ, 150, gigabytes=11),
    Job("tests", None, 200, gigabytes=8),
    Job("speed", DENSE, 150, dry_run_on_torch=True),
    Job("speed", DENSE_AWQ, 100, dry_run_on_torch=True),
    Job("profile", DENSE, 100),
    # It is last because it matters least, and the time may run out.
    Job("speed", DENSE, 80, program="transformers"),
)


@dataclass(frozen=True)
class Options:
    """The options that every job receives."""

    scratch: str
    models: list[str]
    is_dry_run: bool
    is_deterministic: bool

    @property
    def sizes_file(self) -> Path:
        """The setup job writes this file, because the sizes depend on the GPU."""
        return Path(self.scratch) / "sizes.json"

    def folder_of(self, model: str) -> Path:
        return Path(self.scratch) / "checkpoints" / model

    def has_checkpoint(self, model: str) -> bool:
        """The index is written last."""
        return (self.folder_of(model) / "model.safetensors.index.json").exists()


def jobs_of(selection: Sequence[str] | None) -> list[Job]:
    return [job for job in JOBS if not selection or {job.stage, job.name} & set(selection)]


def scratch_parent(models: Sequence[str], *, is_dry_run: bool) -> Path | None:
    """/dev/shm if it has room, because a disk can take minutes. None means the default folder."""
    in_memory = Path("/dev/shm")
    if is_dry_run or not in_memory.is_dir():
        return None
    needed = 1e9 * sum(CHECKPOINT_GIGABYTES[model] for model in models)
    free_memory = psutil.virtual_memory().available
    has_room = shutil.disk_usage(in_memory).free > needed and free_memory > 2.5 * needed
    return in_memory if has_room else None
