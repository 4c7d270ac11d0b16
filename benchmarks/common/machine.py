"""Describes the machine that a benchmark runs on."""

import platform
from pathlib import Path

import torch


def machine(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    name = platform.machine()  # Only Linux on x86 has a model name in cpuinfo.
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
    return f"{name} with {torch.get_num_threads()} threads"
