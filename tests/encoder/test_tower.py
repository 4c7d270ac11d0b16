import numpy as np
import torch

from tandem_compute.reference import ReferenceOps
from tandem_compute.weights import Weights
from tandem_core.checkpoint import Checkpoint
from tandem_encoder.families.registry import family_of
from tests.support.messages import scene


def test_the_path_for_cpus_with_matrix_units_agrees_to_bf16s_precision(tiny, monkeypatch):
    checkpoint, pixels = Checkpoint(tiny), np.asarray(scene(size=(64, 64)))[None]

    def rows(has_matrix_units):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_matrix_units})
        tower = family_of(checkpoint).load_tower(Weights(checkpoint, "bfloat16"), ReferenceOps())
        return tower(torch.tensor(pixels)[None])

    wide, narrow = rows(False), rows(True)
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    assert (narrow - wide).norm() < 4 * torch.finfo(torch.bfloat16).eps * wide.norm()
