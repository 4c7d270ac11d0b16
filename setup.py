"""Builds the CPU kernels, once for each instruction set. pyproject.toml has all other settings."""

import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("services/tandem_compute/csrc")
name_of = runpy.run_path(str(SOURCES.with_name("native") / "names.py"))["name_of"]
# -ffp-contract=off: an FMA in one tile shape and not in another would break batch invariance.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
# -fno-math-errno lets sqrt be vectorised. -fno-wrapv undoes Python's flag, which costs registers.
FLAGS += ["-fno-math-errno", "-fno-wrapv"]
VARIANTS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]  # Every CPU with AVX2 has F16C.
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512bw"]
    VARIANTS["avx512_vnni"] = ["-mavx512f", "-mavx512bw", "-mavx512vnni"]

setup(
    ext_modules=[
        Extension(
            f"tandem_compute.native.{name_of(name)}",
            sources=[str(SOURCES / f"{name}.c")],
            depends=[str(header) for header in sorted(SOURCES.glob("*.h"))],
            extra_compile_args=[*FLAGS, *flags],
            libraries=["m", "pthread"],
            # These are plain libraries for ctypes, so any version of Python can load them.
            py_limited_api=True,
            # Without a compiler, Tandem falls back to torch's ops and logs a warning.
            optional=True,
        )
        for name, flags in VARIANTS.items()
    ],
    options={"build_ext": {"parallel": os.cpu_count()}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
