"""Checks every C kernel of every build against the torch reference, and for batch invariance."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from tandem_compute import cpu
from tandem_compute.native import library, names
from tandem_compute.ops import Activation, Extent, HeadNorms, Routing
from tandem_compute.reference import ReferenceOps
from tandem_core.errors import StartupError
from tests.support.kernels.operands import batch_of, poisoned_cache, random_quantized, random_weight

REFERENCE = ReferenceOps()
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
DTYPES = [torch.float32, torch.bfloat16]
CACHE_DTYPES = [*DTYPES, torch.int8]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rounded_to_int16(x, group_size):
    """Rounds x as the AWQ kernel does."""
    groups = x.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True) / 32767
    return ((groups * (1 / scales)).round() * scales).flatten(1)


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
            residual = torch.randn_like(theirs(x)) if with_extras else None
            assert_close(ours(x, residual), theirs(x, residual), **CLOSE)


@pytest.mark.parametrize("activation", [Activation.IDENTITY, Activation.SWIGLU])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"), [(2, 32, 32), (70, 192, 64), (330, 384, 128)]
)
def test_a_quantised_linear_matches_the_reference(ops, activation, outputs, inputs, group_size):
    settings = random_quantized(outputs, inputs, group_size), torch.randn(outputs), activation
    ours, theirs = ops.linear(*settings), REFERENCE.linear(*settings)
    for rows in (*range(1, 10), 67):
        x = torch.randn(rows, inputs)
        residual = torch.randn_like(theirs(x))
        assert_close(ours(x, residual), theirs(rounded_to_int16(x, group_size), residual), **CLOSE)


def test_a_quantised_linear_holds_at_the_ends_of_its_range(ops):
    weight = random_quantized(2, 128, 128)
    weight.words[0], weight.zeros[0], weight.words[1], weight.zeros[1] = -1, 0, 0, 15
    x = torch.tensor([1e30, -1e30, 1e-20, 0, 1, 1])[:, None].repeat(1, 128)
    x[4, 77], x[5, 3] = torch.nan, torch.inf
    result = ops.linear(weight)(x)
    assert_close(result[:4], REFERENCE.linear(weight)(x[:4]), rtol=1e-5, atol=0)
    assert not result[4:].isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_table_gives_back_its_rows_and_multiplies_by_them(ops, dtype):
    weight, x = random_weight(2101, 37, dtype), torch.randn(3, 37)
    lookup, head = ops.table(weight)
    token_ids = torch.tensor([2100, 0, 33, 33, 1030])
    assert torch.equal(lookup(token_ids), weight[token_ids].float())
    assert torch.equal(head(x), ops.linear(weight)(x))


@pytest.mark.parametrize("normalises", [False, True])
def test_experts_match_the_reference(ops, normalises):
    routing = Routing(0.3 * torch.randn(7), chosen=3, normalises=normalises, scale=1.5)
    weights = [(random_weight(100, 40), random_weight(40, 50)) for _ in range(7)]
    ours, theirs = ops.experts(routing, weights), REFERENCE.experts(routing, weights)
    for rows in (1, 2, 30):
        inputs = torch.randn(rows, 40), torch.randn(rows, 7), torch.randn(rows, 40)
        assert_close(ours(*inputs), theirs(*inputs), **CLOSE)


@pytest.mark.parametrize("normalises", [False, True])
def test_experts_by_softmax_and_without_a_residual_match_the_reference(ops, normalises):
    routing = Routing(torch.zeros(256), 8, normalises, 1, softmax=True)
    weights = [(random_weight(8, 8), random_weight(8, 4)) for _ in range(256)]
    x, logits = torch.randn(3, 8), torch.randn(3, 256) + torch.tensor([[0], [200], [-200]])
    ours, theirs = (each.experts(routing, weights)(x, logits, None) for each in (ops, REFERENCE))
    assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("logit_width", [1, 37])
def test_a_gate_matches_the_reference(ops, logit_width):
    x, logits = torch.randn(20, 37), (30 * torch.randn(20, 50))[:, 3 : 3 + logit_width]
    for residual in (None, torch.randn_like(x)):
        assert_close(ops.gate(x, logits, residual), REFERENCE.gate(x, logits, residual), **CLOSE)


@pytest.mark.parametrize("matrix", [random_weight, random_quantized])
def test_a_row_of_experts_has_the_same_bits_in_any_batch_even_beside_nan(ops, matrix):
    weights = [(matrix(128, 32), matrix(32, 64)) for _ in range(5)]
    experts = ops.experts(Routing(torch.zeros(5), 2, True, 1), weights)
    x, logits = torch.randn(20, 32), torch.randn(20, 5)
    x[0] = logits[0] = torch.nan
    together = experts(x, logits, x)
    assert together[0].isnan().all()
    for row in range(1, 20):
        assert torch.equal(experts(x[[row]], logits[[row]], x[[row]])[0], together[row])


@pytest.mark.parametrize("activation", [Activation.SWIGLU, Activation.GELU_TANH])
def test_activations_hold_far_from_zero_and_keep_nan(ops, activation):
    x = torch.tensor([-1e9, -200, -88, -20, -1e-9, 0, 3, 20, 88, 200, 1e9, torch.nan])[:, None]
    settings = torch.ones(2, 1), None, activation
    ours, theirs = ops.linear(*settings)(x), REFERENCE.linear(*settings)(x)
    assert_close(ours, theirs, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("dtype", [*DTYPES, "awq"])
def test_a_row_of_a_linear_has_the_same_bits_in_any_batch(ops, dtype):
    weight = random_quantized(300, 96) if dtype == "awq" else random_weight(300, 100, dtype)
    linear = ops.linear(weight, activation=Activation.SWIGLU)
    x = torch.randn(40, weight.shape[1])
    together = linear(x)
    for size in range(1, 18):
        assert torch.equal(torch.cat([linear(rows) for rows in x.split(size)]), together)


@pytest.mark.parametrize("width", [1, 37, 576])
def test_norm_matches_the_reference(ops, width):
    x, weight = 10 * torch.randn(70, width), torch.randn(width)
    x[3] = 0
    for residual in (None, torch.randn_like(x)):
        inputs = x, weight, 1e-5, residual
        assert_close(ops.rms_norm(*inputs), REFERENCE.rms_norm(*inputs), **CLOSE)


@pytest.mark.parametrize("width", [1, 37, 768])
def test_layer_norm_matches_torch(ops, width):
    x, (weight, bias) = 10 * torch.randn(70, width) + 5, torch.randn(2, width)
    x[3] = 0
    wanted = torch.layer_norm(x, [width], weight, bias, 1e-6)
    assert_close(ops.layer_norm(x, weight, bias, 1e-6), wanted, **CLOSE)


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs"),
    [(9, 3, 64, 32), (2, 2, 16, 8), (7, 1, 80, 16), (70, 1, 16, 0), (4, 1, 256, 32)],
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


def test_attention_with_head_norms_matches_the_reference(ops):
    qkv = (5 * torch.randn(20, 8 * 32)).split([128, 64, 64], 1)
    batch = batch_of([Extent(0, 20, [1, 0])], 8)
    norms = HeadNorms(torch.rand(32), torch.rand(32), 1e-6)
    ours, theirs = (
        each.attention(*qkv, poisoned_cache(2, 2, 32, torch.float32), batch, norms)
        for each in (ops, REFERENCE)
    )
    assert_close(ours, theirs, **CLOSE)


def test_an_8_bit_cache_stays_within_two_percent_of_a_full_one(ops):
    qkv, batch = torch.randn(3, 100, 128), batch_of([Extent(0, 100, range(7))], 32)
    qkv[1:, 5] = 0
    quantized, full = (
        ops.attention(*qkv, poisoned_cache(7, 2, 64, dtype), batch)
        for dtype in (torch.int8, torch.float32)
    )
    assert 0 < (quantized - full).norm() < 0.02 * full.norm()


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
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
        ("avx2 fma3 avx512_f avx512_bw avx512_vnni", "avx512_vnni"),
    ],
)
def test_the_build_is_chosen_by_the_cpus_flags(monkeypatch, tmp_path, flags, best):
    for variant in library.VARIANTS:
        (tmp_path / f"{names.name_of(variant)}.abi3.so").touch()
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert next(iter(library.usable_builds())) == best


def test_kernels_from_other_source_are_refused_with_the_remedy(monkeypatch, tmp_path):
    pulled, threads = shutil.copytree(names.SOURCES, tmp_path / "csrc"), torch.get_num_threads()
    (pulled / "windows.h").write_text("// Another version.")
    monkeypatch.setattr(names, "SOURCES", pulled)
    with pytest.raises(StartupError, match=r"another version of Tandem.*pip install"):
        cpu.choose_ops("auto", threads)
    assert isinstance(cpu.choose_ops("torch", threads), ReferenceOps)


def test_the_name_avx512_bf16_chooses_the_build_for_those_cpus(monkeypatch):
    [*_, portable] = library.usable_builds().values()
    monkeypatch.setattr(cpu, "usable_builds", lambda: {"avx512_vnni": portable})
    assert cpu.choose_ops("avx512_bf16", torch.get_num_threads()).name == "avx512_vnni"
