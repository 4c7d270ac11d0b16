"""These tests need a GPU. tests/compute/triton runs them on a CPU, in Triton's interpreter.

They do not use tests/conftest.py, so `--confcutdir tests/gpu` can skip its imports.
"""

import os
from importlib.util import find_spec

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

collect_ignore = []
if not (find_spec("av") and find_spec("PIL")):
    collect_ignore += ["test_towers.py", "test_fused_tower.py"]
if not (INTERPRETED or torch.cuda.is_available()):
    collect_ignore += ["test_kernels.py", "test_graphs.py", "test_decoder.py", "test_sampler.py"]
    collect_ignore += ["test_fused_tower.py", "test_gated_delta.py"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_configure(config):
    if not config.getoption("--require-gpu", default=False):
        return
    if INTERPRETED:
        raise pytest.UsageError("TRITON_INTERPRET=1 would keep these tests off the GPU. Unset it.")
    if not torch.cuda.is_available():
        raise pytest.UsageError(
            f"These tests need a GPU, and torch {torch.__version__} sees none. "
            "Check nvidia-smi, and that torch is a CUDA build."
        )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import tiny_model

    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)


@pytest.fixture
def make_ops(device):
    from tandem_compute.gpu.device import Gpu
    from tandem_compute.gpu.ops import TritonOps

    def make(dtype, *, deterministic=False, **switches):
        needs_ampere = dtype == torch.bfloat16 or switches.get("flash_prefill")
        if needs_ampere and not Gpu.of(device).has_tensor_cores(dtype):
            pytest.skip("this GPU has no bfloat16 and no flash attention")
        return TritonOps(device, dtype, deterministic=deterministic, **switches)

    torch.manual_seed(0)
    return make
