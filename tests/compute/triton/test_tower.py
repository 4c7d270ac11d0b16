"""The fused tower without a GPU: compiled in real shapes, on fake tensors, and interpreted."""

import os
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen
from torch.utils._device import _device_constructors

from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.common.modules import FusedOps
from tandem_encoder.families.registry import family_of
from tandem_encoder.tower.runner import GPURunner
from tests import ROOT
from tests.compute.triton.mock_gpus import A100, H100, T4, compiling_for, recording_variants
from tests.compute.triton.test_fake_gpu import GPU, NoHostSync, launches  # noqa: F401
from tests.support.models import tiny

META = torch.device("meta")
# The published widths of the language model and of the tower. The depths stay tiny.
REAL = {
    "qwen2_vl": (3584, {"embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16}),
    "qwen2_5_vl": (3584, {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}),
    "qwen3_vl": (4096, {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}),
    "glm4v": (4096, {"hidden_size": 1536, "intermediate_size": 13696, "num_heads": 12}),
}
CELL = 448  # Pixels. A whole number of cells in every family.


class EmptyWeights:
    quantization = None

    def __init__(self, dtype, device):
        self.dtype, self._device = dtype, device

    def __contains__(self, name):
        return True

    def read(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype, device=self._device)


@pytest.fixture(scope="module", params=REAL)
def family(request, tmp_path_factory):
    (width, vision), folder = REAL[request.param], tmp_path_factory.mktemp("configs")
    recipe = tiny.recipe(request.param, {"hidden_size": width}, vision)
    tiny.write_files(folder, {**recipe.files, "config.json": recipe.published_config})
    family = family_of(Checkpoint(folder))
    # torch caches the functions that `with torch.device` applies to. It must not see a mock first,
    # or later tests would build real models in place of meta ones.
    _device_constructors()
    # The first load imports transformers' modules, which fake tensors would disturb.
    with compiling_for(H100):
        load(family, torch.bfloat16, META)
    return family


def load(family, dtype, device):
    return family.load_tower(EmptyWeights(dtype, device), FusedOps(), [device])


def pictures(*sides):
    return [torch.empty(1, CELL, CELL * n, 3, dtype=torch.uint8, device=META) for n in sides]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [(T4, torch.float16), (A100, torch.float32), (H100, torch.bfloat16)],
    ids=["sm_75", "sm_80", "sm_90"],
)
def test_the_kernels_compile_in_real_shapes(family, gpu, dtype):
    with compiling_for(gpu) as compiled:
        load(family, dtype, META)(pictures(1))
    assert {"add_and_normalise", "rotate_queries_and_keys"} <= {each.name for each in compiled}
    for kernel in compiled:
        assert f".target sm_{gpu.capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= T4.shared_bytes


def test_no_later_call_needs_another_kernel(family):
    with recording_variants(H100) as variants:
        tower = load(family, torch.bfloat16, META)
        tower(pictures(1))
        warm = set(variants)
        tower(pictures(3, 1, 20))
    assert warm and variants == warm


def test_every_matmul_in_a_block_has_aligned_rows(family):
    with recording_variants(H100), mock.patch.object(functional, "linear", wraps=functional.linear):
        load(family, torch.bfloat16, META)(pictures(1))
        first_block = functional.linear.call_args_list[1:5]  # After the patch embedding.
    assert [side % 64 for call in first_block for side in call.args[1].shape] == [0] * 8


@pytest.mark.parametrize("has_flash", [True, False])
def test_the_host_waits_only_for_the_embeddings(family, launches, monkeypatch, has_flash):  # noqa: F811
    event = mock.Mock(synchronize=lambda: launches.append("wait"))
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: has_flash)
    tower = load(family, torch.bfloat16, GPU)
    runner = GPURunner(tower, torch.bfloat16, [GPU], deterministic=False)
    units = [np.zeros((frames, CELL, CELL * frames, 3), np.uint8) for frames in (1, 2)]
    with NoHostSync(), mock.patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as flash:
        image, pair = runner(units)
    assert launches.index("wait") == len(launches) - 1 > 0
    assert flash.call_count == has_flash * len(tower._vision.blocks)
    assert image.is_cpu and (len(pair), pair.shape[2]) == (2 * len(image), family.width)

    launches.clear()
    masks = np.ones((2, CELL // family.cell, CELL // family.cell), bool)
    masks[1, 3:] = False
    cells = np.zeros((2, masks.sum() * family.cell, family.cell, 3), np.uint8)
    with NoHostSync():
        frames = runner.run_chain(cells, Chain((), masks))
    assert launches.index("wait") == len(launches) - 1 > 0
    assert [(rows.is_cpu, rows.shape) for rows in frames] == [(True, image.shape)] * 2


@pytest.mark.slow
def test_the_fused_towers_tests_pass_under_the_interpreter(tmp_path):
    options = "-q", "-p", "no:cacheprovider", "--confcutdir=tests/gpu", f"--basetemp={tmp_path}"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/gpu/test_fused_tower.py"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " skipped" not in result.stdout, result.stdout
