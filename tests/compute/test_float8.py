"""The C kernels for FP8 give the bits of the float32 kernels on the dequantised weights."""

import pytest
import torch

from tandem_compute.matrices import Float8
from tandem_compute.native.panels import Packer, Precision
from tandem_compute.ops import Activation, Routing
from tests.support.kernels.operands import random_float8


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [1, 3, 32])
def test_every_code_has_the_value_that_torch_gives_it(ops, rows):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    by_input = torch.stack([codes.roll(shift) for shift in range(32)])
    linear = ops.linear(Float8(by_input.T.contiguous(), torch.ones(len(codes), 1), 32))
    assert torch.equal(
        linear(torch.eye(32)[:rows]), by_input[:rows].view(torch.float8_e4m3fn).float()
    )


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"),
    [(2, 1, 32), (70, 150, 64), (600, 130, 128), (34, 9000, 128)],
)
def test_a_row_has_the_bits_of_float32_in_any_batch(ops, activation, outputs, inputs, group_size):
    weight, bias = random_float8(outputs, inputs, group_size), torch.randn(outputs)
    ours, theirs = (ops.linear(each, bias, activation) for each in (weight, weight.dequantized()))
    x = torch.randn(67, inputs)
    residual = torch.randn_like(theirs(x))
    expected = theirs(x, residual)
    for rows in (*range(1, 11), 17, 67):
        assert torch.equal(ours(x[-rows:], residual[-rows:]), expected[-rows:])


def test_experts_have_the_bits_of_float32_in_any_batch(ops):
    weights = [(random_float8(100, 40), random_float8(40, 50, 64)) for _ in range(5)]
    routing = Routing(torch.zeros(5), 2, True, 1)
    inputs = torch.randn(40, 40), torch.randn(40, 5), torch.randn(40, 40)
    expected = ops.experts(routing, [(a.dequantized(), b.dequantized()) for a, b in weights])(
        *inputs
    )
    ours = ops.experts(routing, weights)
    for rows in (1, 2, 9, 40):
        assert torch.equal(ours(*(each[:rows] for each in inputs)), expected[:rows])


@pytest.mark.parametrize("precision", Precision)
def test_the_panels_take_the_bytes_that_the_memory_plan_counts(precision):
    weight = random_float8(64, 256, 128)
    assert Packer(16, precision).pack(weight).words.nbytes == weight.nbytes == 64 * (256 + 2 * 4)
