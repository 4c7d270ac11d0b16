"""The CPU and memory limits of this process's cgroup, in versions 1 and 2.

A limit also binds all the cgroups below it, so the tightest ancestor counts.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")
# In each list, the files of version 2 come first.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota, rounded up, if that is lower."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none.
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for folder in _folders("cpu"):
        for names in _CPU_FILES:
            with suppress(ValueError):
                quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
                if quota > 0:  # Without a limit, the quota is "max" or -1.
                    limits.append(math.ceil(quota / period))
    return min(limits)


def memory_limits() -> list[int]:
    """Every limit on this process's memory, in bytes."""
    values = []
    for folder in _folders("memory"):
        values += [_read(folder / name).strip() for name in _MEMORY_FILES]
        # Version 1 also reports the limit of ancestors that a container cannot see.
        values += re.findall(r"hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
    return [int(value) for value in values if value.isdecimal()]


def _folders(controller: str) -> list[Path]:
    """The folders of this process's cgroup, and of its ancestors that are mounted."""
    paths = {}  # For each type of file system.
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    folders = []
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2]
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container often has only its own cgroup mounted. `root` is then that cgroup's path.
        root, point = (Path(_unescape(field)) for field in mount.split(" ")[3:5])
        below = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
        folders += [point / each for each in (below, *below.parents)]
    return folders


def _unescape(field: str) -> str:
    """mountinfo writes spaces and backslashes as octal numbers."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _read(path: Path) -> str:
    """Returns "" for a file that this system or this version does not have."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
