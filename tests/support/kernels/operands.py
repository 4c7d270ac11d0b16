"""Random weights, caches and batches, for the tests of each back end's kernels."""

import math

import torch

from tandem_compute.matrices import Float8, Quantized
from tandem_compute.ops import Batch, LayerCache


def random_weight(outputs, inputs, dtype=torch.float32):
    return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)


def random_quantized(outputs, inputs, group_size=32):
    groups = outputs, inputs // group_size
    return Quantized(
        torch.randint(-(2**31), 2**31, (outputs, inputs // 8), dtype=torch.int32),
        torch.randint(16, groups, dtype=torch.uint8),
        (torch.rand(groups) * inputs**-0.5 / 4).half(),
    )


def random_float8(outputs, inputs, group_size=32):
    values = torch.randn(outputs, inputs) * 100 ** torch.rand(outputs, inputs)
    codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.rand(outputs, math.ceil(inputs / group_size)) * inputs**-0.5 / 20
    return Float8(codes, scales, group_size)


def poisoned_cache(blocks, kv_heads, head_dim, dtype, device=None):
    """The cache is filled with NaN, so a kernel that reads an unwritten slot fails its test."""
    cache = LayerCache.allocate(blocks, kv_heads, head_dim, dtype, device)
    for tensor in (cache.keys, cache.values) if cache.scales is None else (cache.scales,):
        tensor.fill_(torch.nan)
    return cache


def batch_of(extents, pairs):
    positions = torch.cat([torch.arange(extent.start, extent.end) for extent in extents])
    angles = torch.outer(
        torch.arange(max(256.0, positions.max() + 1.0)), 0.7 ** torch.arange(pairs)
    )
    return Batch.of(extents, angles.cos()[positions], angles.sin()[positions])
