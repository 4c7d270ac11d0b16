"""Towers on fake GPUs, whose tensors have a device and a shape but no values."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common.attention import AttentionWindows
from tandem_encoder.families.registry import family_of
from tests.encoder.towers import TOWERS, chain_of, load, mixed_units

# Without CUDA, torch cannot slice even a fake CUDA tensor. It checks meta devices as strictly.
KIND = "cuda" if torch.cuda.device_count() > 1 else "meta"
GPUS = torch.device(KIND, 0), torch.device(KIND, 1)


class FakeWeights(Weights):
    def read(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype)


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_a_tower_over_two_gpus_mixes_no_devices_and_reads_no_value_back(written, monkeypatch, name):
    checkpoint = written(name)
    units = mixed_units(checkpoint)
    wanted = [(rows.shape, torch.float16, GPUS[1]) for rows in load(checkpoint)(units)]
    _, cells, chain = chain_of(checkpoint)
    wanted += [wanted[0]] * len(chain.masks)
    weights = FakeWeights(checkpoint, "float16")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with FakeTensorMode(allow_non_fake_inputs=True):
        tower = family_of(checkpoint).load_tower(weights, ReferenceOps(), GPUS)
        found = tower([torch.empty(u.shape, dtype=torch.uint8, device=GPUS[0]) for u in units])
        cells = torch.empty(cells.shape, dtype=torch.uint8, device=GPUS[0])
        found = [*found, *tower.run_chain(cells, chain)]
    assert [(rows.shape, rows.dtype, rows.device) for rows in found] == wanted


def test_a_tensor_that_is_left_on_the_first_gpu_would_be_noticed(written, monkeypatch):
    monkeypatch.setattr(AttentionWindows, "to", lambda windows, device: windows)
    with pytest.raises(RuntimeError, match=f"{KIND}:1.*{KIND}:0"):
        test_a_tower_over_two_gpus_mixes_no_devices_and_reads_no_value_back(
            written, monkeypatch, "qwen2_vl"
        )
