import platform
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tandem_compute.native.library import VARIANTS, usable_builds
from tandem_compute.native.names import SOURCES, name_of
from tandem_compute.native.ops import NativeOps
from tandem_compute.native.panels import Precision

EMULATED = Path(__file__).parent / "emulated"


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(variant, marks=[] if variant in usable_builds() else [pytest.mark.slow])
        for variant in VARIANTS
    ],
)
def build(request, tmp_path_factory):
    """A factory of NativeOps for each C build. If the CPU lacks AVX-512, it is emulated."""
    variant = request.param
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    if variant in usable_builds():
        return partial(NativeOps, variant, usable_builds()[variant], 3)
    if platform.machine() == "x86_64" or variant == "portable":
        built = list(SOURCES.with_name("native").glob(f"{name_of(variant)}.*so"))
        assert built, f"the {variant} kernels did not compile"
    if variant == "avx2":
        pytest.skip("this CPU lacks AVX2")
    library = tmp_path_factory.mktemp("kernels") / f"{variant}.so"
    flags = ["-O1", "-ffp-contract=off", "-Wno-psabi", "-shared", "-fPIC", "-pthread"]
    source = SOURCES / f"{variant}.c"
    subprocess.run(["cc", *flags, f"-I{EMULATED}", source, "-o", library, "-lm"], check=True)
    return partial(NativeOps, variant, library, 3)


@pytest.fixture(scope="session")
def ops(build):
    """Ops that do not quantize weights. test_integers.py covers the other precisions."""
    return build(Precision.BF16)
