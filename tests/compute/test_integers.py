"""The int16 and int8 kernels of every build: rounding error, overflow and batch invariance."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tandem_compute.native import integers
from tandem_compute.native.library import usable_builds
from tandem_compute.native.ops import NativeOps
from tandem_compute.native.panels import Precision
from tandem_compute.ops import Activation, Routing
from tandem_compute.reference import ReferenceOps
from tests.support.kernels.operands import random_weight

REFERENCE, BF16 = ReferenceOps(), torch.bfloat16
PRECISIONS = [Precision.INT16, Precision.INT12, Precision.INT8_WEIGHTS, Precision.INT8]
# The error limit for int16. In a group of 128 with norm 32767, a value is about 2900, and rounding
# moves it by 0.29 on average, or 1e-4. The rest is for the weights. bf16 rounding costs 1.7e-3.
SIXTEEN_BITS = 2e-4


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def error(result, wanted):
    assert result.shape == wanted.shape
    return float((result.double() - wanted).norm() / wanted.double().norm())


def dequantized_weights(weight, precision):
    if precision in (Precision.INT16, Precision.INT12):
        levels, scales = integers.quantize_int16(weight)
        return levels * scales[:, None]
    levels, scales = integers.quantize_int8(weight)
    return (levels.float() - 128) * scales[:, None]


def exactly_quantizable(rows, inputs, precision):
    """Inputs that quantize without error: multiples of a scale that differs in each group."""
    groups = math.ceil(inputs / 128)
    levels = torch.randint(-127, 128, (rows, groups * 128)).double()
    levels[:, inputs:] = 0
    levels = levels.unflatten(1, (groups, 128))
    levels[..., 0] = 127 if precision is Precision.INT8 else 20479
    x = levels / levels[..., :1] * torch.rand(rows, groups, 1)
    return x.flatten(1)[:, :inputs].float().contiguous()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (70, 37), (330, 160), (34, 2100)])
def test_but_for_rounding_a_linear_is_the_reference(build, precision, activation, outputs, inputs):
    weight, bias = random_weight(outputs, inputs, BF16), torch.randn(outputs)
    ours = build(precision).linear(weight, bias, activation)
    theirs = REFERENCE.linear(dequantized_weights(weight, precision), bias, activation)
    for rows in (*range(1, 10), 67):
        x = exactly_quantizable(rows, inputs, precision)
        residual = torch.randn_like(theirs(x))
        assert_close(ours(x, residual), theirs(x, residual), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "bound"),
    # In 8 bits a step is 1/127 of a peak of about 3.5 deviations, and the error 0.29 steps.
    [(Precision.INT16, SIXTEEN_BITS), (Precision.INT8_WEIGHTS, 0.01), (Precision.INT8, 0.014)],
)
def test_rounding_costs_what_its_bits_predict(build, precision, bound):
    weight, x = random_weight(64, 1024, BF16), torch.randn(20, 1024)
    assert error(build(precision).linear(weight)(x), x.double() @ weight.double().T) < bound


def test_nearly_all_bf16_weights_survive_in_16_bits_exactly():
    weight = random_weight(64, 1024, BF16)
    assert (dequantized_weights(weight, Precision.INT16) == weight).float().mean() > 0.95


def test_every_bf16_weight_has_the_same_value_in_12_bits_as_in_16(build):
    """Each row has every bf16 value of the 16 binades below its own peak, with both signs."""
    peaks = torch.tensor([1, 1.25, 1.49, 1.5, 1.99]).bfloat16().view(torch.int16)
    below = (peaks[:, None] - torch.arange(16 * 128, dtype=torch.int16)).view(BF16)
    weight = torch.cat([below, -below], 1)[:, torch.randperm(32 * 128)]
    wanted = dequantized_weights(weight, Precision.INT16)
    lookup, compact = build(Precision.INT12).table(weight)
    assert torch.equal(lookup(torch.arange(len(weight))), wanted)
    x = torch.eye(weight.shape[1])
    assert torch.equal(compact(x), build(Precision.INT16).linear(weight)(x))


@pytest.mark.parametrize("rows", [1, 2, 8, 9, 200])
def test_12_bits_give_the_bits_of_16(build, rows):
    weight, x = random_weight(300, 1100, BF16), torch.randn(rows, 1100)
    compact, plain = (build(each).linear(weight) for each in (Precision.INT12, Precision.INT16))
    assert torch.equal(compact(x), plain(x))


def test_a_huge_input_coarsens_only_its_own_group(build):
    weight, x = random_weight(64, 256, BF16), torch.randn(8, 256)
    weight[:, :128], x[:, 5] = 0, 1e6
    assert error(build(Precision.INT16).linear(weight)(x), x @ weight.float().T) < SIXTEEN_BITS


@pytest.mark.parametrize(("outlier", "beats_bf16"), [(100, True), (1000, False)])
def test_its_group_is_finer_than_bf16_beside_an_unused_input_100_times_as_large(
    build, outlier, beats_bf16
):
    weight, x = random_weight(64, 128, BF16), torch.randn(50, 128)
    weight[:, 5], x[:, 5] = 0, outlier
    exact, in_bf16 = (each.float() @ weight.float().T for each in (x, x.bfloat16()))
    ours = build(Precision.INT16).linear(weight)(x)
    assert (error(ours, exact) < error(in_bf16, exact)) == beats_bf16


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("spread", [1, 4, 128])
def test_the_largest_possible_sums_do_not_overflow(build, precision, spread):
    """The inputs are parallel to the weights, whose sizes cover every rounding of the scale."""
    weight = torch.zeros(257, 128, dtype=BF16)
    weight[:, :spread] = torch.linspace(0, 2, 257)[:, None]
    x = torch.tensor([1, -1, 1e15, 1e-12, 0])[:, None] * (torch.arange(128) < spread)
    assert_close(build(precision).linear(weight)(x), x @ weight.float().T, rtol=2e-4, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_input_plus_the_largest_weight_does_not_overflow(build, sign):
    """Winograd's identity adds an input to a weight. Each one-hot input is in every tile row."""
    weight = torch.ones(4) * torch.linspace(1, 2, 256)[:, None]
    weight, x = (sign * weight).bfloat16(), sign * torch.eye(4).repeat_interleave(8, 0)
    assert_close(build(Precision.INT16).linear(weight)(x), x @ weight.float().T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_output(build, precision, poison):
    weight, x = random_weight(40, 200, BF16), torch.randn(3, 200)
    x[1, 130] = weight[7, 3] = poison
    wanted = torch.ones(3, 40, dtype=torch.bool)
    wanted[1] = wanted[:, 7] = False
    assert torch.equal(build(precision).linear(weight)(x).isfinite(), wanted)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_has_the_same_bits_in_any_batch_and_any_build(build, precision):
    weight, x = random_weight(300, 300, BF16), torch.randn(40, 300)
    linear = build(precision).linear(weight)
    together = linear(x)
    for size in range(1, 18):
        assert torch.equal(torch.cat([linear(rows) for rows in x.split(size)]), together)
    if build.args[0] != "portable":  # The portable build has no FMA.
        best = NativeOps(*next(iter(usable_builds().items())), 1, precision)
        assert best.name == "portable" or torch.equal(best.linear(weight)(x), together)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_table_gives_back_the_rows_that_it_multiplies_by(build, precision):
    weight, token_ids = random_weight(9001, 37, BF16), torch.tensor([9000, 0, 33, 33, 7103])
    lookup, _ = build(precision).table(weight)
    assert torch.equal(lookup(token_ids), dequantized_weights(weight, precision)[token_ids])


def test_experts_run_on_integers_too(build):
    routing = Routing(torch.zeros(5), chosen=2, normalises=True, scale=1)
    weights = [(random_weight(100, 40, BF16), random_weight(40, 50, BF16)) for _ in range(5)]
    inputs = torch.randn(30, 40), torch.randn(30, 5), torch.zeros(30, 40)
    ours = build(Precision.INT16).experts(routing, weights)(*inputs)
    assert 0 < error(ours, REFERENCE.experts(routing, weights)(*inputs)) < SIXTEEN_BITS


def exact_attention(*qkv):
    by_head = (x.double().transpose(1, 2) for x in qkv)
    return functional.scaled_dot_product_attention(*by_head).transpose(1, 2)


WINDOWS = [(1, 1, 1, 8), (3, 5, 2, 20), (2, 128, 1, 64), (1, 129, 3, 72), (1, 403, 2, 80)]


@pytest.mark.parametrize("shape", WINDOWS)
def test_attention_in_windows_rounds_four_operands_to_16_bits(ops, shape):
    qkv = torch.randn(*shape[:2], 3, *shape[2:]).unbind(2)
    assert error(ops.attention_in_windows(*qkv), exact_attention(*qkv)) < 2 * SIXTEEN_BITS


@pytest.mark.parametrize("shape", WINDOWS[1:])  # A lone patch's value is kept exactly.
def test_in_int8_it_rounds_them_to_8_bits_and_alike_in_any_build(build, shape):
    """A maximum of 3 std is 127 levels, and rounding moves a value by 0.29: 0.007 per operand."""
    qkv = torch.randn(*shape[:2], 3, *shape[2:]).unbind(2)
    result = build(Precision.INT8).attention_in_windows(*qkv)
    assert 2 * SIXTEEN_BITS < error(result, exact_attention(*qkv)) < 0.015
    if build.args[0] != "portable":  # The portable build has no FMA.
        best = NativeOps(*next(iter(usable_builds().items())), 1, Precision.INT8)
        assert best.name == "portable" or torch.equal(best.attention_in_windows(*qkv), result)


@pytest.mark.parametrize("place", [0, 130, 299])
def test_a_key_that_takes_all_attention_gives_its_value(ops, place):
    queries, keys, values = torch.randn(3, 1, 300, 1, 16)
    queries[..., 0], keys[:, place, :, 0] = 100, 1e4
    wanted = values[:, place, None].expand_as(values)
    assert error(ops.attention_in_windows(queries, keys, values), wanted) < SIXTEEN_BITS


@pytest.mark.parametrize("gap", [6, 10, 11.2, 14])
def test_what_is_rounded_away_beside_a_far_likelier_key_is_a_500th_of_a_value(ops, gap):
    """127 weights, each of which can be off by half of 1 / 32767."""
    queries, keys = torch.zeros(2, 1, 1024, 1, 16)
    values = torch.ones_like(keys)
    queries[..., 0], keys[:, 0, :, 0], values[:, 0] = 4, gap, 0
    result = ops.attention_in_windows(queries, keys, values)
    assert (result - exact_attention(queries, keys, values)).abs().max() < 1 / 500


def test_even_attention_to_equal_values_does_not_overflow(ops):
    zeros, ones = torch.zeros(1, 257, 1, 16), torch.ones(1, 257, 1, 16)
    assert error(ops.attention_in_windows(zeros, zeros, ones), ones) < 2 * SIXTEEN_BITS


@pytest.mark.parametrize("precision", [Precision.INT16, Precision.INT8])
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_shows_in_its_own_window_alone(build, precision, operand):
    ops, qkv = build(precision), torch.randn(3, 2, 150, 1, 16)
    clean = ops.attention_in_windows(*qkv)
    qkv[operand, 0, 140, 0, 3] = torch.nan
    result = ops.attention_in_windows(*qkv)
    assert result[0, 140, 0, 3].isnan()
    assert torch.equal(result[1], clean[1])
