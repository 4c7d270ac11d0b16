"""Towers on fake GPUs, whose tensors have a device and a shape but no values."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common.attention import AttentionWindows
from tandem_encoder.families.registry import family_of
from tests.encoder.towers import TOWERS, load, noise

# Without CUDA, torch cannot slice even a fake CUDA tensor. It checks meta devices as strictly.
KIND = "cuda" if torch.cuda.device_count() > 1 else "meta"
GPUS = torch.device(KIND, 0), torch.device(KIND, 1)


class FakeWeights(Weights):
    def read(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype)


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_a_tower_over_two_gpus_mixes_no_devices_and_reads_no_value_back(written, name):
    checkpoint = written(name)
    pixels = noise(checkpoint)
    shape = load(checkpoint)([pixels] * 3).shape
    weights = FakeWeights(checkpoint, "float16")
    with FakeTensorMode(allow_non_fake_inputs=True):
        tower = family_of(checkpoint).load_tower(weights, ReferenceOps(), GPUS)
        rows = tower(torch.empty(3, *pixels.shape, dtype=torch.uint8, device=GPUS[0]))
    assert (rows.shape, rows.dtype, rows.device) == (shape, torch.float16, GPUS[1])


def test_a_tensor_that_is_left_on_the_first_gpu_would_be_noticed(written, monkeypatch):
    monkeypatch.setattr(AttentionWindows, "to", lambda windows, device: windows)
    with pytest.raises(RuntimeError, match=f"{KIND}:1.*{KIND}:0"):
        test_a_tower_over_two_gpus_mixes_no_devices_and_reads_no_value_back(written, "qwen2_vl")
