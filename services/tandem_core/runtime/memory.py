"""How much memory this process holds."""

import resource
from pathlib import Path

_STATUS = Path("/proc/self/status")


def peak_resident_bytes() -> int:
    """The peak since the process started."""
    if not _STATUS.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS, where it is in bytes.
    # On Linux, getrusage would count the process that started this one.
    return _status_bytes(b"VmHWM:")


def resident_bytes() -> int:
    """On a system without /proc, this is the peak."""
    return _status_bytes(b"VmRSS:") if _STATUS.exists() else peak_resident_bytes()


def readings() -> dict[str, float]:
    return {"resident": resident_bytes(), "peak_resident": peak_resident_bytes()}


def _status_bytes(field: bytes) -> int:
    after = _STATUS.read_bytes().partition(field)[2].split()
    return 1024 * int(after[0]) if after else 0
