"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("services/tandem_compute/csrc")
# Contracting a * b + c in one tile shape and not in another would break batch invariance.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
# The first lets square roots be vectorised. The second undoes Python's flag, which costs registers.
FLAGS += ["-fno-math-errno", "-fno-wrapv"]
VARIANTS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma"]
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512bw"]
    VARIANTS["avx512_vnni"] = ["-mavx512f", "-mavx512bw", "-mavx512vnni"]

setup(
    ext_modules=[
        Extension(
            f"tandem_compute.native.kernels_{name}",
            sources=[str(SOURCES / f"{name}.c")],
            depends=[str(header) for header in sorted(SOURCES.glob("*.h"))],
            extra_compile_args=[*FLAGS, *flags],
            libraries=["m", "pthread"],
            # Plain libraries for ctypes, so any version of Python can load them.
            py_limited_api=True,
            # Without a compiler, Tandem runs on torch's ops and says so.
            optional=True,
        )
        for name, flags in VARIANTS.items()
    ],
    options={"build_ext": {"parallel": os.cpu_count()}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
