"""Chooses the CPU kernels, and tunes malloc for them."""

import contextlib
import ctypes
import logging

import torch

from tandem_compute.native.library import has_any_build, usable_builds
from tandem_compute.native.ops import NativeOps
from tandem_compute.native.panels import Precision
from tandem_compute.ops import Ops
from tandem_compute.reference import ReferenceOps
from tandem_core.errors import StartupError
from tandem_core.runtime import cgroups

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# Other names that --kernels accepts. Every CPU with avx512_bf16 also has avx512_vnni.
_KERNEL_ALIASES = {"avx512_bf16": "avx512_vnni"}
_INSTALL_HINT = "For the C kernels, install a C compiler and then Tandem again."

log = logging.getLogger(__name__)


def default_threads() -> int:
    """torch's own default counts the host's cores, whatever the container's CPU quota is."""
    return min(torch.get_num_threads(), cgroups.usable_cores())


def choose_ops(
    kernels: str,
    threads: int | None,
    dtype: str = "bfloat16",
    quantized: Precision | None = None,
    *,
    for_decoder: bool = False,
) -> Ops:
    """`kernels` is "auto", "torch" or the name of a C build."""
    threads = threads or default_threads()
    torch.set_num_threads(threads)
    builds = usable_builds()
    if not builds and has_any_build() and kernels != "torch" and dtype != "float16":
        raise StartupError(
            "The C kernels were compiled from another version of Tandem. Compile them again: in "
            "Tandem's folder, run `pip install --editable .` or `make demo`. Or use the slower "
            "--kernels torch."
        )
    fastest = next(iter(builds), "torch")
    name = fastest if kernels == "auto" else _KERNEL_ALIASES.get(kernels, kernels)
    if dtype == "float16" and name != "torch":
        if kernels != "auto":
            raise StartupError(f"--kernels {name} has no float16. Use --dtype bfloat16.")
        name = "torch"
    if name in builds:
        log.info("Using the %s kernels on %d threads", name, threads)
        # Decoding is memory-bound. A tower is not, and so it would only pay for the unpacking.
        compact = Precision.INT12 if for_decoder and name != "portable" else None
        return NativeOps(name, builds[name], threads, quantized or compact)
    if quantized:
        remedy = f"Use one of: {', '.join(builds)}." if builds else _INSTALL_HINT
        raise StartupError(f"--quantization int8 needs C kernels that this CPU runs. {remedy}")
    if name != "torch":
        choices = ", ".join([*builds, "torch"])
        raise StartupError(f"--kernels {name} cannot run here. These can: {choices}.")
    log.warning(
        "Using torch's ops, which are slower, and whose results can vary with the batch.%s",
        "" if builds else f" {_INSTALL_HINT}",
    )
    return ReferenceOps()


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, so that each step's activations cause no page faults.

    Call it after loading the model, so that the loader's large temporaries are still released.
    """
    with contextlib.suppress(AttributeError):  # Other C libraries have neither function.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)
