"""The fused blocks against transformers, with pictures of several sizes in one call."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from tandem_compute.gpu.device import Gpu
from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.common import modules
from tandem_encoder.families.dynamic_resolution import fused_block
from tandem_encoder.families.registry import family_of
from tests.encoder.towers import chain_of, error, noise, reference
from tests.support.models import tiny

FLOAT32 = 1e-4  # Only the order of sums differs.
TIMES_THE_UNFUSED_ERROR = 1.25  # In 16 bits, the two round at different places.
# Heads of 24 and a width of 48, so that each kernel's masks are needed.
VISION = {
    "qwen2_vl": {"embed_dim": 48},
    "qwen2_5_vl": {"hidden_size": 48},
    "qwen3_vl": {"hidden_size": 48},
    "glm4v": {"hidden_size": 48},
}


def flash_attention(queries, keys, values, starts, key_starts, longest, longest_keys, *rest, **_):
    """Stands in for the CUDA op behind varlen_attn, and has the same requirements."""
    lengths, (dropout, is_causal) = starts.diff(), rest
    assert queries.itemsize == 2 and queries.shape[2] % 8 == 0 and not (dropout or is_causal)
    assert queries.stride(2) == keys.stride(2) == values.stride(2) == 1
    assert starts.dtype == torch.int32 and torch.equal(starts, key_starts)
    assert longest == longest_keys == lengths.max() and lengths.sum() == len(queries)
    out = torch.empty_like(queries)
    for start, end in pairwise(starts.tolist()):
        window = (x[start:end].transpose(0, 1).float() for x in (queries, keys, values))
        out[start:end] = functional.scaled_dot_product_attention(*window).transpose(0, 1)
    return out, *(torch.empty(0) for _ in range(4))


@pytest.fixture
def cpu_acts_as_a_gpu(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(modules, "cpu_has", lambda flag: True)  # Keeps bfloat16 activations.
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
        monkeypatch.setattr(fused_block, "_has_flash", lambda _, kind, **__: kind.itemsize == 2)


@pytest.mark.usefixtures("cpu_acts_as_a_gpu")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", VISION)
def test_a_fused_tower_gives_transformers_rows(device, tmp_path, monkeypatch, name, dtype):
    if dtype == "bfloat16" and not Gpu.of(device).has_tensor_cores(torch.bfloat16):
        pytest.skip("this GPU has no bfloat16")
    monkeypatch.setattr(fused_block, "_PATCHES_PER_MLP", 33)
    checkpoint = Checkpoint(tiny.write(name, tmp_path, vision=VISION[name]))
    twin = tiny.twin(name, vision=VISION[name])
    kinds = (2, (3, 3)), (1, (1, 2)), (2, (1, 2)), (1, (1, 1))
    units = [noise(checkpoint, seed, *kind) for seed, kind in enumerate(kinds)]
    wanted = torch.cat([reference(twin, checkpoint, unit) for unit in units])

    def error_of(ops):
        tower = family_of(checkpoint).load_tower(Weights(checkpoint, dtype), ops, [device])
        assert isinstance(tower._vision.blocks[0], fused_block.FusedBlock) == (ops.name == "triton")
        rows = torch.cat(tower([torch.from_numpy(unit).to(device) for unit in units]))
        assert rows.dtype == getattr(torch, dtype)
        return error(rows.cpu(), wanted)

    limit = FLOAT32 if dtype == "float32" else TIMES_THE_UNFUSED_ERROR * error_of(ReferenceOps())
    assert error_of(modules.FusedOps()) < limit


@pytest.mark.parametrize("name", VISION)
def test_a_fused_tower_runs_a_chain(device, tmp_path, name):
    checkpoint = Checkpoint(tiny.write(name, tmp_path, vision=VISION[name]))
    twin, weights = tiny.twin(name, vision=VISION[name]), Weights(checkpoint, "float32")
    units, cells, chain = chain_of(checkpoint, cells=(1, 3))
    tower = family_of(checkpoint).load_tower(weights, modules.FusedOps(), [device])
    rows = torch.cat([*tower.run_chain(torch.from_numpy(cells).to(device), chain)]).cpu()
    assert error(rows, torch.cat([reference(twin, checkpoint, unit) for unit in units])) < FLOAT32
