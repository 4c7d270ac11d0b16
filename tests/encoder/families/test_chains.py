"""Towers that run only some cells of each frame."""

import math
import weakref

import numpy as np
import pytest
import torch

from tandem_compute import cpu
from tandem_encoder.families.common import attention
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.preprocessing import cut_cells
from tests.encoder.towers import TOWERS, all_rows, chain_of, error, load, noise

FLOAT32 = 1e-5


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_cells_that_run_again_in_an_equal_frame_give_the_exact_rows(written, monkeypatch, name):
    checkpoint = written(name)
    units, cells, chain = chain_of(checkpoint)
    tower = load(checkpoint)
    wanted = all_rows(tower, units)
    assert error(torch.cat(tower.run_chain(cells, chain)), wanted) < FLOAT32
    monkeypatch.setattr(attention, "_SCORES_PER_CALL", 1)
    assert error(torch.cat(tower.run_chain(cells, chain)), wanted) < FLOAT32


@pytest.mark.parametrize("name", ["smolvlm", "internvl_hf", "qwen2_5_vl", "qwen3_vl"])
def test_changed_cells_get_new_rows_and_still_cells_keep_theirs(written, name):
    checkpoint = written(name)
    tower, cell = load(checkpoint), family_of(checkpoint).cell
    before, after = noise(checkpoint, cells=(4, 4)), noise(checkpoint, 1, cells=(4, 4))
    side, top = before.shape[1] // cell, math.isqrt(len(tower([before])[0]))
    still = side // top  # Only the top line of rows changes.
    after[:, still * cell :] = before[:, still * cell :]
    masks = np.ones((2, side, side), bool)
    masks[1, still:] = False
    key, changed = tower.run_chain(cut_cells([before, after], masks, cell), Chain((), masks))
    [exact] = tower([after])
    assert error(changed[top:], key[top:]) < FLOAT32
    assert error(changed[:top], exact[:top]) < error(key[:top], exact[:top]) / 2


def test_a_tower_whose_frames_can_be_large_holds_one_frames_rows_at_a_time(written):
    checkpoint = written("qwen3_vl")
    _, cells, chain = chain_of(checkpoint)
    frames = load(checkpoint)._tower.run_chain(torch.from_numpy(cells), chain)
    taken = [weakref.ref(rows) for rows in frames]
    assert [rows() for rows in taken] == [None] * len(chain.masks)


@pytest.mark.parametrize("queries", [1, 33, 100])
def test_the_c_kernel_gives_a_query_the_same_bits_among_fewer_queries(queries):
    attend = cpu.choose_ops("auto", 2).attention_in_windows
    q, k, v = torch.randn(3, 2, 300, 3, 20, generator=torch.Generator().manual_seed(0))
    assert torch.equal(attend(q[:, :queries].contiguous(), k, v), attend(q, k, v)[:, :queries])
