from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem_core.errors import StartupError
from tandem_decoder.model.architecture import Architecture, MoeConfig, Rope, TensorNames
from tandem_decoder.model.shard import shards_of
from tests.support.models.shapes import dry_run_decoder, internvl_awq

QWEN2_VL_2B = Architecture(
    layers=28,
    width=1536,
    mlp_width=8960,
    heads=12,
    kv_heads=2,
    head_dim=128,
    vocabulary=151_936,
    context=32_768,
    norm_epsilon=1e-6,
    rope=Rope(1e6, ()),
    names=TensorNames(""),
    has_qkv_bias=True,
    may_tie=True,
)


@given(
    kv_heads=st.integers(1, 8),
    sharing=st.integers(1, 8),
    head_dim=st.sampled_from([64, 80, 128]),
    groups=st.integers(1, 75),
    group_size=st.sampled_from([1, 32, 128]),
    ranks=st.integers(2, 9),
)
def test_a_split_covers_the_model_once_or_is_refused_with_sizes_that_work(
    kv_heads, sharing, head_dim, groups, group_size, ranks
):
    arch = replace(QWEN2_VL_2B, heads=kv_heads * sharing, kv_heads=kv_heads, head_dim=head_dim)
    arch = replace(arch, mlp_width=128 * groups, vocabulary=92_553)
    try:
        shards = shards_of(arch, ranks, group_size)
    except StartupError as refusal:
        usable = [int(size) for size in str(refusal).rpartition(": ")[2][:-1].split(", ")]
        assert ranks not in usable and (group_size > 1 or ranks > arch.heads)
        assert [len(shards_of(arch, size, group_size)) for size in usable] == usable
        return
    for part, size in (("heads", arch.heads), ("mlp", arch.mlp_width), ("vocabulary", 92_553)):
        parts = [getattr(shard, part) for shard in shards]
        assert all(parts) and [own.start for own in parts] == [0, *(own.stop for own in parts[:-1])]
        assert parts[-1].stop == size
    for shard in shards:
        assert shard.mlp.start % group_size == shard.heads.start * head_dim % group_size == 0
        # The kernels give each of a rank's KV heads an equal run of its queries.
        each = len(shard.heads) // len(shard.kv_heads)
        assert [head // sharing for head in shard.heads] == sorted([*shard.kv_heads] * each)


def test_seventy_groups_go_four_ways_unevenly_and_two_kv_heads_are_replicated():
    shards = shards_of(QWEN2_VL_2B, 4, 128)
    assert [len(shard.mlp) // 128 for shard in shards] == [17, 18, 17, 18]
    assert [list(shard.kv_heads) for shard in shards] == [[0], [0], [1], [1]]


def test_a_width_that_awq_cannot_quantise_does_not_keep_the_experts_from_splitting():
    experts = MoeConfig(1, 128, 8, expert_width=1408, shared_width=1408, normalises=True, scale=1)
    shards = shards_of(replace(QWEN2_VL_2B, mlp_width=10_944, mixture=experts), 2, 128)
    assert [shard.mlp for shard in shards] == [range(5440), range(5440, 10_944)]
    assert [shard.expert for shard in shards] == [range(640), range(640, 1408)]


def test_heads_that_would_cut_an_awq_group_are_refused():
    internvl2_1b = replace(QWEN2_VL_2B, heads=14, head_dim=64)
    with pytest.raises(StartupError, match=r"14 heads of 64.*groups of 128.*work: 1\.$"):
        shards_of(internvl2_1b, 2, 128)


def test_internvl2_40b_awq_shards_eight_ways(tmp_path):
    shape = {"layers": 60, "width": 7168, "mlp_width": 20_480, "heads": 56, "vocabulary": 64_007}
    weights = internvl_awq(tmp_path, "llama", **shape)
    whole = dry_run_decoder(weights).bytes
    assert whole == pytest.approx(19.35e9, rel=0.01)
    for rank in range(8):
        assert dry_run_decoder(weights, rank, 8).bytes == pytest.approx(whole / 8, rel=0.005)
