"""Checks every Triton kernel against the torch reference, and for batch invariance."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tandem_compute.gpu.attention import batches
from tandem_compute.gpu.attention import launcher as attention
from tandem_compute.ops import Activation, Extent, HeadNorms, LayerCache, Routing
from tandem_compute.reference import ReferenceOps
from tandem_core.errors import StartupError
from tests.support.kernels.operands import (
    batch_of,
    poisoned_cache,
    random_float8,
    random_quantized,
    random_weight,
)

REFERENCE = ReferenceOps()
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
IDENTITY, SWIGLU, GELU = Activation

# numpy, which the interpreter computes with, warns of the NaN that some cases are about.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches(ours, theirs, dtype):
    """Results are near 1. 16 bits may be four roundings off. float32 differs in sum order."""
    tolerance = 1e-5 if dtype == F32 else 4 * torch.finfo(dtype).eps
    assert_close(ours.cpu(), theirs.to(ours.dtype), rtol=tolerance, atol=tolerance, equal_nan=True)


def on(device, *tensors):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def matrix(outputs, inputs, dtype, group):
    """`group` is 0 for plain weights, a size for 4 bits, or a name such as "fp8 in 32s"."""
    if isinstance(group, str):
        return random_float8(outputs, inputs, int(group.removeprefix("fp8 in ").rstrip("s")))
    if group:
        return random_quantized(outputs, inputs, group)
    return random_weight(outputs, inputs, dtype)


@pytest.mark.parametrize(
    ("dtype", "group", "activation", "outputs", "inputs", "row_counts"),
    [
        (F32, 0, SWIGLU, 22, 37, (1, 2, 33)),
        (F16, 0, GELU, 19, 1100, (1, 5)),
        (F32, 32, SWIGLU, 14, 160, (1, 17)),
        (BF16, 128, IDENTITY, 16, 640, (1, 3)),
        slow(BF16, 64, SWIGLU, 70, 192, (257,)),
        slow(F32, 0, IDENTITY, 2, 1, (1, 16, 17)),
        slow(F32, 0, GELU, 70, 1100, (1, 16, 32)),
        slow(F16, 0, IDENTITY, 1040, 48, (2, 17)),
        slow(BF16, 0, SWIGLU, 2100, 37, (3,)),
        slow(BF16, 0, IDENTITY, 70, 2100, (1, 2)),
        slow(F32, 64, GELU, 70, 192, (1, 9, 33)),
        slow(F32, 128, IDENTITY, 16, 4224, (1, 9)),
        slow(F16, 32, IDENTITY, 66, 96, (2, 16, 32, 65)),
        slow(F16, 64, SWIGLU, 130, 128, (1, 3, 64)),
        (F32, "fp8 in 32s", SWIGLU, 14, 150, (1, 17)),
        slow(BF16, "fp8 in 128s", IDENTITY, 70, 1100, (1, 3, 257)),
        slow(F16, "fp8 in 64s", GELU, 66, 192, (1, 33)),
    ],
)
def test_linear_matches_the_reference(
    make_ops, device, dtype, group, activation, outputs, inputs, row_counts
):
    weight, ops = matrix(outputs, inputs, dtype, group), make_ops(dtype)
    for bias in (None, torch.randn(outputs)):
        ours, theirs = (each.linear(weight, bias, activation) for each in (ops, REFERENCE))
        for rows in row_counts:
            x = torch.randn(rows, inputs)
            residual = None if bias is None else torch.randn_like(theirs(x))
            assert_matches(ours(*on(device, x, residual)), theirs(x, residual), dtype)


@pytest.mark.parametrize("max_triton_rows", [0, 64], ids=["cuBLAS", "Triton"])
@pytest.mark.parametrize(
    ("dtype", "group", "activation", "outputs", "inputs"),
    [(BF16, 0, IDENTITY, 32, 48), slow(F16, 0, SWIGLU, 22, 550), slow(BF16, 32, SWIGLU, 32, 64)],
)
def test_a_linear_that_rounds_gives_the_models_dtype(
    make_ops, device, max_triton_rows, dtype, group, activation, outputs, inputs
):
    settings = matrix(outputs, inputs, dtype, group), torch.randn(outputs).to(dtype), activation
    ours = make_ops(dtype, max_triton_rows=max_triton_rows).linear(*settings, rounds=True)
    for rows in (1, 5):
        x = torch.randn(rows, inputs).to(dtype)
        result = ours(x.to(device))
        assert result.dtype == dtype
        assert_matches(result, REFERENCE.linear(*settings)(x.float()), dtype)


@pytest.mark.parametrize(
    ("dtype", "group"),
    [
        (F16, 0),
        slow(BF16, 0),
        slow(F32, 0),
        slow(F16, 128),
        slow(F32, 32),
        slow(BF16, "fp8 in 128s"),
    ],
)
def test_a_row_of_a_linear_is_right_and_has_the_same_bits_in_any_batch(
    make_ops, device, dtype, group
):
    settings = matrix(70, 256 if group else 550, dtype, group), torch.randn(70), SWIGLU
    linear = make_ops(dtype, deterministic=True).linear(*settings)
    x = torch.randn(130, settings[0].shape[1])
    together = linear(x.to(device))
    assert_matches(together, REFERENCE.linear(*settings)(x), dtype)
    for rows in (slice(0, 1), slice(129, 130), slice(5, 7), slice(50, 67), slice(1, 66)):
        assert torch.equal(linear(x[rows].to(device)), together[rows])


def test_a_float32_weight_in_a_16_bit_model_multiplies_in_float32(make_ops, device):
    weight = random_weight(16, 64)
    for rows in (1, 20):
        x = torch.randn(rows, 64)
        assert_matches(make_ops(F16).linear(weight)(x.to(device)), x @ weight.T, F32)


@pytest.mark.parametrize("group", [slow(0), slow(32)])
def test_sums_beyond_the_range_of_float16_stay_finite(make_ops, device, group):
    weight = torch.ones(2, 128, dtype=F16)
    if group:
        weight = random_quantized(2, 128, group)
        weight.words[0], weight.zeros[0], weight.words[1], weight.zeros[1] = -1, 0, 0, 15
        weight.scales[:] = 1
    for rows in (1, 9, 257):
        x = torch.full((rows, 128), 4096.0)
        result = make_ops(F16).linear(weight)(x.to(device))
        assert torch.equal(result.cpu(), REFERENCE.linear(weight)(x))


@pytest.mark.parametrize("activation", [SWIGLU, GELU])
def test_activations_hold_far_from_zero_and_keep_nan(make_ops, device, activation):
    x = torch.tensor([-1e9, -200, -88, -20, -1e-9, 0, 3, 20, 88, 200, 1e9, torch.nan])[:, None]
    settings = torch.ones(2, 1), None, activation
    ours = make_ops(F32).linear(*settings)(x.to(device))
    assert_matches(ours, REFERENCE.linear(*settings)(x), F32)


def test_a_table_gives_back_its_rows_and_multiplies_by_them(make_ops, device):
    weight, x = random_weight(101, 37, F16), torch.randn(3, 37)
    lookup, head = make_ops(F16).table(weight)
    token_ids = torch.tensor([100, 0, 33, 33])
    assert torch.equal(lookup(token_ids.to(device)).cpu(), weight[token_ids].float())
    assert_matches(head(x.to(device)), x @ weight.float().T, F16)


@pytest.mark.parametrize("width", [1, 37, 576, 7168])
def test_norm_matches_the_reference(make_ops, device, width):
    x, weight = 10 * torch.randn(3, width), torch.randn(width)
    x[1] = 0
    for residual in (None, torch.randn_like(x)):
        ours = make_ops(F32).rms_norm(*on(device, x, weight), 1e-5, *on(device, residual))
        assert_matches(ours, REFERENCE.rms_norm(x, weight, 1e-5, residual), F32)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_residual_stream_stays_float32_and_its_norm_is_rounded_once(make_ops, device, dtype):
    x, weight = 1e5 * torch.randn(3, 37), torch.randn(37)  # Beyond the range of float16.
    ops, update = make_ops(dtype), (1e4 * torch.randn(3, 37)).to(dtype)
    total, normed = ops.add_and_norm(*on(device, x, update, weight), 1e-5)
    assert torch.equal(total.cpu(), x + update)
    assert normed.dtype == dtype
    expected, half_step = REFERENCE.rms_norm(x + update, weight, 1e-5), torch.finfo(dtype).eps / 2
    assert_close(normed.cpu().float(), expected, rtol=half_step + 1e-5, atol=1e-7)

    sandwiched = ops.rms_norm(*on(device, update, weight), 1e-5, *on(device, x))
    assert sandwiched.dtype == F32
    assert_matches(sandwiched, REFERENCE.rms_norm(update.float(), weight, 1e-5, x), F32)


def both_experts(ops, routing, width, hidden, dtype, group):
    weights = [
        (matrix(2 * hidden, width, dtype, group), matrix(width, hidden, dtype, group))
        for _ in routing.bias
    ]
    placed = replace(routing, bias=routing.bias.to(ops.device))
    return ops.experts(placed, iter(weights)), REFERENCE.experts(routing, weights)


@pytest.mark.parametrize(
    ("dtype", "group", "count", "chosen", "width", "hidden", "row_counts"),
    [
        (F32, 0, 3, 2, 13, 7, (1, 26)),
        slow(F16, 0, 5, 3, 70, 37, (2, 120)),
        slow(BF16, 32, 16, 2, 32, 32, (1, 2, 9)),
        slow(F32, 64, 3, 3, 64, 192, (33,)),
        slow(F16, 0, 128, 8, 16, 8, (1, 131)),
        slow(F32, "fp8 in 32s", 3, 2, 64, 40, (1, 9)),
    ],
)
def test_experts_match_the_reference(
    make_ops, device, dtype, group, count, chosen, width, hidden, row_counts
):
    routing = Routing(0.3 * torch.randn(count), chosen, normalises=not group, scale=1.5)
    ours, theirs = both_experts(make_ops(dtype), routing, width, hidden, dtype, group)
    for rows in row_counts:
        inputs = torch.randn(rows, width), torch.randn(rows, count), torch.randn(rows, width)
        assert_matches(ours(*on(device, *inputs)), theirs(*inputs), dtype)


@pytest.mark.parametrize("normalises", [False, True])
def test_experts_by_softmax_and_without_a_residual_match_the_reference(
    make_ops, device, normalises
):
    routing = Routing(torch.zeros(5), 2, normalises, 1, softmax=True)
    ours, theirs = both_experts(make_ops(F32), routing, 8, 8, F32, 0)
    x, logits = torch.randn(3, 8), torch.randn(3, 5) + torch.tensor([[0], [200], [-200]])
    assert_matches(ours(*on(device, x, logits), None), theirs(x, logits, None), F32)


@pytest.mark.parametrize(("dtype", "width", "logits"), [(F32, 1100, 1), (BF16, 37, 37)])
def test_a_gate_matches_the_reference(make_ops, device, dtype, width, logits):
    x, wide = torch.randn(3, width).to(dtype), torch.randn(3, 5 + logits).to(dtype)
    for residual in (None, torch.randn(3, width)):
        ours = make_ops(dtype).gate(x.to(device), wide.to(device)[:, 5:], *on(device, residual))
        assert_matches(ours, REFERENCE.gate(x.float(), wide[:, 5:].float(), residual), dtype)


def test_of_experts_that_tie_the_first_are_chosen(make_ops, device):
    ours, theirs = both_experts(make_ops(F32), Routing(torch.zeros(5), 2, True, 1), 8, 8, F32, 0)
    x, logits = torch.randn(2, 8), torch.tensor([[0.0, 0, 0, 0, 0], [-200, 1, 0, 1, 1]])
    assert_matches(ours(*on(device, x, logits, x)), theirs(x, logits, x), F32)


@pytest.mark.parametrize(("dtype", "group"), [slow(F16, 0), slow(F32, 32)])
def test_a_row_of_experts_has_the_same_bits_in_any_batch_even_beside_nan(
    make_ops, device, dtype, group
):
    ops, routing = make_ops(dtype, deterministic=True), Routing(torch.zeros(3), 2, True, 1)
    ours, theirs = both_experts(ops, routing, 32, 64, dtype, group)
    x, logits = torch.randn(100, 32), torch.randn(100, 3)
    x[0] = logits[0] = torch.nan
    together = ours(*on(device, x, logits, x))
    assert_matches(together, theirs(x, logits, x), dtype)
    for rows in (slice(1, 2), slice(99, 100), slice(40, 45)):
        assert torch.equal(ours(*on(device, x[rows], logits[rows], x[rows])), together[rows])


def attend(ops, qkv, widths, cache, batch, norms=None):
    if norms:
        norms = HeadNorms(*on(ops.device, norms.queries, norms.keys), norms.epsilon)
    return ops.attention(*qkv.to(ops.device).split(widths, 1), cache, ops.place(batch), norms)


BOUNDARIES = ([1, 15, 129], [1, 1, 1], [62, 1, 26], [1, 1, 1])
SHORT = ([1, 66], [17, 1])


@pytest.mark.parametrize(
    ("dtype", "int8_cache", "heads", "kv_heads", "head_dim", "pairs", "steps"),
    [
        (F32, False, 3, 1, 24, 8, SHORT),
        (F16, True, 2, 2, 16, 8, ([1, 17], [2, 1])),
        slow(F32, True, 2, 1, 64, 32, BOUNDARIES),
        slow(F16, False, 7, 1, 128, 32, BOUNDARIES),
        slow(BF16, False, 4, 2, 80, 40, BOUNDARIES),
        slow(BF16, True, 18, 1, 16, 0, SHORT),
        slow(BF16, False, 2, 1, 256, 32, SHORT),
        slow(F32, True, 2, 1, 160, 80, ([1, 17], [2, 1])),
    ],
)
def test_attention_matches_the_reference(
    make_ops, device, dtype, int8_cache, heads, kv_heads, head_dim, pairs, steps
):
    check_attention(make_ops(dtype), dtype, int8_cache, heads, kv_heads, head_dim, pairs, steps)


@pytest.mark.parametrize(("dtype", "int8_cache"), [(F16, False), slow(BF16, True)])
def test_flash_attention_takes_the_longest_prefill_and_triton_the_rest(
    make_ops, monkeypatch, dtype, int8_cache
):
    monkeypatch.setattr(batches, "MAX_FLASH_TOKENS", 40)  # The last step's context is longer.
    steps = [1, 19, 3], [2, 17, 1], [1, 1, 1], [1, 5, 2]
    check_attention(make_ops(dtype, flash_prefill=True), dtype, int8_cache, 4, 2, 24, 8, steps)


def test_programs_loop_over_more_spans_than_the_grid_has(make_ops, monkeypatch):
    for name, value in ("_USUAL_DECODES", 1), ("_USUAL_PREFILLS", 1), ("EXTRA_SPLITS", 1):
        monkeypatch.setattr(attention, name, value)
    check_attention(make_ops(F32), F32, False, 2, 1, 16, 8, ([2, 3, 2], [1, 1, 1]))


def check_attention(ops, dtype, int8_cache, heads, kv_heads, head_dim, pairs, steps):
    device, tables = ops.device, [blocks.tolist() for blocks in torch.randperm(30).split(10)]
    shape = 30, kv_heads, head_dim, torch.int8 if int8_cache else dtype
    ours, theirs = poisoned_cache(*shape, device), poisoned_cache(*shape)
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    lengths = [0] * len(steps[0])
    for counts in steps:
        extents = [
            Extent(length, length + count, table)
            for length, count, table in zip(lengths, counts, tables, strict=False)
        ]
        lengths = [extent.end for extent in extents]
        qkv, batch = torch.randn(sum(counts), sum(widths)).to(dtype), batch_of(extents, pairs)
        if int8_cache:
            # Make RoPE exact, or an FMA could round a key to the next int8 value.
            batch = replace(batch, cos=batch.cos.round(), sin=batch.sin.round())
            qkv[0] = 0
        result = attend(ops, qkv, widths, ours, batch)
        assert result.dtype == dtype
        assert_matches(result, attend(REFERENCE, qkv.float(), widths, theirs, batch), dtype)


def test_attention_with_head_norms_matches_the_reference(make_ops, device):
    qkv, widths = torch.randn(5, 8 * 24), [96, 48, 48]
    qkv[:, :144] *= 5
    batch = batch_of([Extent(0, 5, [1])], 4)
    norms = HeadNorms(torch.rand(24), torch.rand(24), 1e-6)
    ours, theirs = (
        attend(each, qkv, widths, poisoned_cache(2, 2, 24, F32, each.device), batch, norms)
        for each in (make_ops(F32), REFERENCE)
    )
    assert_matches(ours, theirs, F32)


@pytest.mark.parametrize("dtype", [F32, slow(F16)])
def test_a_long_context_is_decoded_in_splits_of_several_tiles(make_ops, device, dtype):
    ops, length, widths = make_ops(dtype), 2100, [32, 16, 16]
    # With one value for all of a block, the caches are equal in any layout.
    filled = torch.randn(2, 132, 1, 1, 1).expand(-1, -1, -1, 16, 16).to(dtype).contiguous()
    ours, theirs = LayerCache(*filled.to(device, copy=True)), LayerCache(*filled)
    qkv = torch.randn(1, 64)
    batch = batch_of([Extent(length, length + 1, torch.randperm(132).tolist())], 8)
    expected = attend(REFERENCE, qkv, widths, theirs, batch)
    assert_matches(attend(ops, qkv, widths, ours, batch), expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(F16, F16), slow(F32, F32), slow(BF16, torch.int8)]
)
def test_attention_has_the_same_bits_in_any_chunking_and_as_decode(
    make_ops, device, dtype, cache_dtype
):
    ops, qkv = make_ops(dtype, deterministic=True), torch.randn(70, 5 * 32)

    def in_chunks_of(*sizes):
        cache, blocks = poisoned_cache(5, 1, 32, cache_dtype, device), torch.randperm(5).tolist()
        results, start = [], 0
        for rows in qkv.split(sizes):
            batch = batch_of([Extent(start, start + len(rows), blocks)], 16)
            results.append(attend(ops, rows, [96, 32, 32], cache, batch))
            start += len(rows)
        return torch.cat(results)

    whole = in_chunks_of(70)
    assert whole.isfinite().all()
    assert torch.equal(in_chunks_of(1, 15, 1, 46, 1, 1, 4, 1), whole)


@pytest.mark.slow
def test_a_cache_of_more_than_2_to_the_31_elements_is_addressed_rightly(make_ops, device):
    blocks = 2**31 // (16 * 128) + 1
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 5e9:
        pytest.skip("this GPU has under 5 GB free")
    huge = LayerCache.allocate(blocks, 1, 128, torch.int8, device)  # Unwritten pages cost nothing.
    qkv, ops = torch.randn(3, 3 * 128), make_ops(F16)
    ours, theirs = (
        attend(ops, qkv, 128, cache, batch_of([Extent(0, 3, [len(cache.keys) - 1])], 64))
        for cache in (huge, poisoned_cache(1, 1, 128, torch.int8, device))
    )
    assert torch.equal(ours, theirs)
    assert huge.keys[-1].any()


@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 8).double(), torch.ones(8, 2).T])
def test_a_tensor_that_a_kernel_would_misread_is_refused(make_ops, device, x):
    with pytest.raises(ValueError, match="dense float32 rows"):
        make_ops(F32).linear(torch.ones(4, 8))(x.to(device))


def test_awq_groups_of_another_size_are_refused(make_ops):
    with pytest.raises(StartupError, match=r"groups have 256 inputs.*32, 64, 128"):
        make_ops(F16).linear(random_quantized(8, 256, 256))
