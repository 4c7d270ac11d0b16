"""Every build of every kernel against the torch reference, and against itself in other batches."""

import pytest
import torch
from torch.testing import assert_close

from tandem_compute.native import library
from tandem_compute.ops import Activation, Batch, Extent, LayerCache
from tandem_compute.reference import ReferenceOps

REFERENCE = ReferenceOps()
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random_weight(outputs, inputs, dtype=torch.float32):
    return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)


def poisoned_cache(blocks, kv_heads, head_dim, dtype):
    """Whatever reads a place that was never written gets NaN."""
    cache = LayerCache.allocate(blocks, kv_heads, head_dim, dtype)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def batch_of(extents, pairs, **options):
    positions = torch.cat([torch.arange(extent.start, extent.end) for extent in extents])
    angles = torch.outer(torch.arange(256.0), 0.7 ** torch.arange(pairs))
    return Batch.of(extents, angles.cos()[positions], angles.sin()[positions], **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (70, 37), (330, 64), (34, 2100)])
def test_linear_matches_the_reference(ops, dtype, activation, outputs, inputs):
    weight, bias = random_weight(outputs, inputs, dtype), torch.randn(outputs)
    for with_extras in (False, True):
        settings = weight, bias if with_extras else None, activation
        ours, theirs = ops.linear(*settings), REFERENCE.linear(*settings)
        for rows in (*range(1, 11), 17, 67):
            x = torch.randn(rows, inputs)
            rounds = ops.multiplies_bf16 and dtype == torch.bfloat16
            as_multiplied = x.bfloat16().float() if rounds else x
            residual = torch.randn_like(theirs(x)) if with_extras else None
            assert_close(ours(x, residual), theirs(as_multiplied, residual), **CLOSE)


@pytest.mark.parametrize("activation", [Activation.SWIGLU, Activation.GELU_TANH])
def test_activations_hold_far_from_zero_and_keep_nan(ops, activation):
    x = torch.tensor([-1e9, -200, -88, -20, -1e-9, 0, 3, 20, 88, 200, 1e9, torch.nan])[:, None]
    settings = torch.ones(2, 1), None, activation
    ours, theirs = ops.linear(*settings)(x), REFERENCE.linear(*settings)(x)
    assert_close(ours, theirs, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_a_linear_has_the_same_bits_in_any_batch(ops, dtype):
    linear = ops.linear(random_weight(300, 100, dtype), activation=Activation.SWIGLU)
    x = torch.randn(40, 100)
    together = linear(x)
    for size in range(1, 18):
        assert torch.equal(torch.cat([linear(rows) for rows in x.split(size)]), together)


@pytest.mark.parametrize("width", [1, 37, 576])
def test_norm_matches_the_reference(ops, width):
    x, weight = 10 * torch.randn(70, width), torch.randn(width)
    x[3] = 0
    assert_close(ops.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x, weight, 1e-5), **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs"),
    [(9, 3, 64, 32), (2, 2, 16, 8), (7, 1, 80, 16), (70, 1, 16, 0)],
)
def test_attention_matches_the_reference(ops, dtype, heads, kv_heads, head_dim, pairs):
    tables = [blocks.tolist() for blocks in torch.randperm(21).split(7)]
    ours, theirs = (poisoned_cache(21, kv_heads, head_dim, dtype) for _ in range(2))
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    lengths = [0, 0, 0]
    for counts in ([1, 15, 70], [1, 1, 1], [31, 1, 26], [1, 1, 1]):
        extents = [
            Extent(length, length + count, table)
            for length, count, table in zip(lengths, counts, tables, strict=True)
        ]
        lengths = [extent.end for extent in extents]
        qkv, batch = (
            torch.randn(sum(counts), sum(widths)).split(widths, 1),
            batch_of(extents, pairs),
        )
        expected = REFERENCE.attention(*qkv, theirs, batch)
        assert_close(ops.attention(*qkv, ours, batch), expected, **CLOSE)


def test_attention_without_a_mask_matches_torchs(ops):
    qkv = 2 * torch.randn(3, 50, 64)
    batch = batch_of([Extent(0, 50, range(4))], 0, causal=False)
    by_head = qkv.unflatten(2, (2, 32)).transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(0, 1).flatten(1)
    result = ops.attention(*qkv, poisoned_cache(4, 2, 32, torch.float32), batch)
    assert_close(result, expected, **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_has_the_same_bits_in_any_chunking(ops, dtype):
    qkv = torch.randn(100, 5 * 32)

    def in_chunks_of(size):
        cache, blocks = poisoned_cache(7, 1, 32, dtype), torch.randperm(7).tolist()
        results = []
        for start in range(0, 100, size):
            batch = batch_of([Extent(start, min(100, start + size), blocks)], 16)
            inputs = qkv[start : start + size].split([96, 32, 32], 1)
            results.append(ops.attention(*inputs, cache, batch))
        return torch.cat(results)

    whole = in_chunks_of(100)
    for size in (1, 2, 7, 16, 33):
        assert torch.equal(in_chunks_of(size), whole)


def test_a_replayed_step_equals_one_run_op_by_op(ops):
    project, out = ops.linear(random_weight(96, 32)), ops.linear(random_weight(32, 32))
    cache, norm = poisoned_cache(4, 1, 32, torch.float32), torch.randn(32)

    def forward(x, batch):
        qkv = project(ops.rms_norm(x, norm, 1e-5)).split(32, 1)
        return out(ops.attention(*qkv, cache, batch), residual=x)

    compiled, start = ops.compile(forward), 0
    for rows in (3, 1, 3, 1, 20, 1, 16):
        x, batch = torch.randn(rows, 32), batch_of([Extent(start, start + rows, [2, 0, 3, 1])], 16)
        assert torch.equal(compiled(x, batch), forward(x, batch))
        start += rows


@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 8).double(), torch.ones(8, 2).T])
def test_a_tensor_that_a_kernel_would_misread_is_refused(ops, x):
    with pytest.raises(ValueError, match="dense float32 rows"):
        ops.linear(torch.ones(4, 8))(x)


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("", "portable"),
        ("avx2", "portable"),
        ("avx2 fma3", "avx2"),
        ("avx2 fma3 avx512_f avx512_bw", "avx512"),
        ("avx2 fma3 avx512_f avx512_bw avx512_bf16", "avx512_bf16"),
    ],
)
def test_the_build_is_chosen_by_the_cpus_flags(monkeypatch, tmp_path, flags, best):
    for variant in library.VARIANTS:
        (tmp_path / f"kernels_{variant}.abi3.so").touch()
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert next(iter(library.usable_builds())) == best
