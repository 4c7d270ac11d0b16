"""Which part of a model each rank holds under tensor parallelism."""

import math
from dataclasses import dataclass
from itertools import pairwise

from tandem_core.errors import StartupError
from tandem_decoder.model.architecture import Architecture

_LARGEST_SUGGESTED = 16


@dataclass(frozen=True, slots=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    expert: range  # Of each routed expert's width.
    shared_expert: range
    vocabulary: range


class _Indivisible(Exception):
    pass


def shards_of(arch: Architecture, ranks: int, group_size: int) -> list[Shard]:
    """As even as whole heads and whole groups of quantised inputs allow."""
    try:
        return _shards(arch, ranks, group_size)
    except _Indivisible as obstacle:
        usable = [n for n in range(1, _LARGEST_SUGGESTED + 1) if _divides(arch, n, group_size)]
        raise StartupError(
            f"This model cannot be split {ranks} ways, because of its {obstacle}. "
            f"These values of --tensor-parallel-size work: {', '.join(map(str, usable))}."
        ) from None


def _divides(arch: Architecture, ranks: int, group_size: int) -> bool:
    try:
        return bool(_shards(arch, ranks, group_size))
    except _Indivisible:
        return False


def _shards(arch: Architecture, ranks: int, group_size: int) -> list[Shard]:
    group_size = group_size if ranks > 1 else 1
    grouping = f", in AWQ groups of {group_size}" * (group_size > 1)

    def width(count: int) -> list[range]:
        if not count:
            return [range(0)] * ranks
        # A width that is not whole groups, such as GLM-4.5V's first, is one that AWQ left plain.
        step = math.gcd(count, group_size)
        return _split(range(count), ranks, step, f"MLP width of {count}{grouping}")

    sharing, mixture = arch.heads // arch.kv_heads, arch.mixture
    heads = _heads(arch, ranks, math.lcm(group_size, arch.head_dim) // arch.head_dim, grouping)
    parts = zip(
        heads,
        [range(own.start // sharing, -(-own.stop // sharing)) for own in heads],
        width(arch.mlp_width),
        width(mixture.expert_width if mixture else 0),
        width(mixture.shared_width if mixture else 0),
        _split(range(arch.vocabulary), ranks, 1, f"vocabulary of {arch.vocabulary}"),
        strict=True,
    )
    return [Shard(*part) for part in parts]


def _heads(arch: Architecture, ranks: int, step: int, grouping: str) -> list[range]:
    """A rank has all the queries of some KV heads, or some queries of one that is replicated."""
    sharing = arch.heads // arch.kv_heads
    what = f"{arch.heads} heads of {arch.head_dim} on {arch.kv_heads} KV heads{grouping}"
    if ranks <= arch.kv_heads:
        return _split(range(arch.heads), ranks, math.lcm(sharing, step), what)
    return [
        part
        for kv_head, sharers in enumerate(_split(range(ranks), arch.kv_heads, 1, what))
        for part in _split(
            range(kv_head * sharing, (kv_head + 1) * sharing), len(sharers), step, what
        )
    ]


def _split(whole: range, parts: int, step: int, what: str) -> list[range]:
    steps, left_over = divmod(len(whole), step)
    if steps < parts or left_over:
        raise _Indivisible(what)
    edges = [whole.start + steps * part // parts * step for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
