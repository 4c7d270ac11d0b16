"""Checks AWQ's layout against words that were not packed by Tandem's code."""

import pytest
import torch
from safetensors.torch import save_file

from tandem_compute.loading.formats.awq import from_gemm
from tandem_compute.loading.weights import Weights
from tandem_compute.matrices import fuse, unpack
from tandem_core.model.checkpoint import Checkpoint
from tests.support.models.awq import rounded


def signed(words):
    return torch.tensor(words).to(torch.int32)


def test_a_word_worked_out_by_hand():
    # From its lowest nibble up it has columns 0, 2, 4, 6, 1, 3, 5, 7. As an int32 it is negative.
    assert unpack(signed([0xF642_7531])).tolist() == [1, 2, 3, 4, 5, 6, 7, 15]

    qweight = signed([[0xF642_7531], *[[0]] * 7])
    scales = torch.tensor([[1, 1, 1, 1, 0.5, 0.5, 0.5, 2]]).half()
    weight = from_gemm(qweight, signed([[0x0008_0003]]), scales).dequantized()
    assert weight[:, 0].tolist() == [1 - 3, 2 - 8, 3, 4, 2.5, 3, 3.5, 30]
    assert weight[:, 7].tolist() == [-3, -8, 0, 0, 0, 0, 0, 0]


def test_words_that_autoawq_packed():
    """WQLinear_GEMM.from_linear of AutoAWQ 0.2.9 gave these, for the codes and zeros below."""
    qweight = [
        [0x19914040, 0x2AA25151],
        [0xB1F5D793, 0x4A8E602C],
        [0x59596EE6, 0x6A6A7FF7],
        [0xF1BDF539, 0x8A468EC2],
        [0x99118C8C, 0xAA229D9D],
        [0x317513DF, 0xCA0EAC68],
        [0xD9D9AA22, 0xEAEABB33],
        [0x713D3175, 0x0AC6CA0E],
    ]
    outputs, inputs = torch.arange(16)[:, None], torch.arange(8)
    codes = (outputs**2 + 3 * inputs + outputs * inputs + outputs // 8) % 16
    zeros, scales = (5 * outputs + 3) % 16, (outputs + 1) / 8
    read = from_gemm(signed(qweight), signed([[0x6C2817D3, 0xE4A09F5B]]), scales.T.half())
    assert torch.equal(read.dequantized(), (codes - zeros) * scales)


@pytest.mark.parametrize("rows", [None, range(13, 30), [47, 3, 3, 20]])
@pytest.mark.parametrize("columns", [None, range(128, 384)])
def test_any_outputs_and_whole_groups_of_inputs_are_read_packed(tmp_path, rows, columns):
    stored, expected = rounded(torch.randn(48, 384), 128)
    save_file(
        {f"up.{n}": t.contiguous() for n, t in stored.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text("{}")
    matrix = Weights(Checkpoint(tmp_path), "float32").matrix("up", 48, 384, rows, columns)
    expected = expected[list(rows or range(48))][:, list(columns or range(384))]
    assert torch.equal(matrix.dequantized(), expected)
    assert matrix.nbytes < expected.numel() * 0.53
    assert torch.equal(fuse([matrix, matrix[:2]]).dequantized()[-2:], expected[:2])
