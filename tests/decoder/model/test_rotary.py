from dataclasses import replace

import numpy as np
import pytest
import torch

from tandem_decoder.model import rotary
from tandem_decoder.model.architecture import Rope
from tests.support.models.random_decoders import TINY


@pytest.mark.parametrize("axes", [(0,) * 8, (0, 0, 1, 1, 1, 2, 2, 2), (0, 1, 2, 0, 1, 2, 0, 0)])
def test_a_rows_bits_do_not_depend_on_whether_its_batch_fits_the_table(axes):
    embed = rotary.Rotary(replace(TINY, context=500, rope=Rope(1e6, axes=axes)))
    positions = np.random.default_rng(0).integers(500, size=(99, 3))
    with_a_far_one = np.concatenate([positions, [[0, 0, 500]]])
    looked_up, computed = (embed(each, np.ones(1, int)) for each in (positions, with_a_far_one))
    for ours, theirs in zip(looked_up, computed, strict=True):
        assert ours.is_contiguous() and theirs.is_contiguous()
        assert torch.equal(ours, theirs[:-1])
