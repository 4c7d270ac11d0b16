"""Which part of a model each rank holds under tensor parallelism."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from tandem_core.errors import StartupError
from tandem_decoder.model.architecture import Architecture

_MAX_SUGGESTED_RANKS = 16


@dataclass(frozen=True, slots=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    expert: range  # This rank's part of every routed expert.
    shared_expert: range
    vocabulary: range
    delta_key_heads: range  # Each comes with the value heads that share it.


class _Indivisible(Exception):
    """Its message names the part of the model that cannot be split."""


def shards_of(arch: Architecture, ranks: int, group_size: int) -> list[Shard]:
    """Splits the model as evenly as possible, without cutting a head or a quantisation group."""
    try:
        return _shards(arch, ranks, group_size)
    except _Indivisible as part:
        usable = []
        for size in range(1, _MAX_SUGGESTED_RANKS + 1):
            with suppress(_Indivisible):
                _shards(arch, size, group_size)
                usable.append(str(size))
        raise StartupError(
            f"This model cannot be split {ranks} ways, because of its {part}. "
            f"These values of --tensor-parallel-size work: {', '.join(usable)}."
        ) from None


def _shards(arch: Architecture, ranks: int, group_size: int) -> list[Shard]:
    group_size = group_size if ranks > 1 else 1
    grouping = f", in quantisation groups of {group_size}" if group_size > 1 else ""

    def width(count: int) -> list[range]:
        if not count:
            return [range(0)] * ranks
        # AWQ does not quantise a layer whose width is not whole groups, as in GLM-4.5V's first MLP.
        step = math.gcd(count, group_size)
        return _split(range(count), ranks, step, f"MLP width of {count}{grouping}")

    heads_per_kv, mixture = arch.heads // arch.kv_heads, arch.mixture
    heads = _heads(arch, ranks, math.lcm(group_size, arch.head_dim) // arch.head_dim, grouping)
    parts = zip(
        heads,
        [range(own.start // heads_per_kv, math.ceil(own.stop / heads_per_kv)) for own in heads],
        width(arch.mlp_width),
        width(mixture.expert_width if mixture else 0),
        width(mixture.shared_width if mixture else 0),
        _split(range(arch.vocabulary), ranks, 1, f"vocabulary of {arch.vocabulary}"),
        _delta_key_heads(arch, ranks, group_size, grouping),
        strict=True,
    )
    return [Shard(*part) for part in parts]


def _heads(arch: Architecture, ranks: int, step: int, grouping: str) -> list[range]:
    """Each rank's query heads. With more ranks than KV heads, the KV heads are replicated."""
    heads_per_kv = arch.heads // arch.kv_heads
    what = f"{arch.heads} heads of {arch.head_dim} on {arch.kv_heads} KV heads{grouping}"
    if ranks <= arch.kv_heads:
        return _split(range(arch.heads), ranks, math.lcm(heads_per_kv, step), what)
    parts = []
    for kv_head, its_ranks in enumerate(_split(range(ranks), arch.kv_heads, 1, what)):
        queries = range(kv_head * heads_per_kv, (kv_head + 1) * heads_per_kv)
        parts += _split(queries, len(its_ranks), step, what)
    return parts


def _delta_key_heads(arch: Architecture, ranks: int, group_size: int, grouping: str) -> list[range]:
    if not arch.delta:
        return [range(0)] * ranks
    shape = arch.delta.shape
    values = shape.value_heads // shape.key_heads * shape.value_dim
    what = f"{shape.key_heads} key heads of linear attention{grouping}"
    return _split(range(shape.key_heads), ranks, math.lcm(group_size, values) // values, what)


def _split(whole: range, parts: int, step: int, what: str) -> list[range]:
    steps, left_over = divmod(len(whole), step)
    if steps < parts or left_over:
        raise _Indivisible(what)
    edges = [whole.start + steps * part // parts * step for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
