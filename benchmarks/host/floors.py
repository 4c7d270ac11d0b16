"""The shortest times that an H100 needs for Qwen2.5-VL-7B, from its bandwidth and its FLOPs."""

import numpy as np

_BYTES_PER_S, _FLOPS = 3.0e12, 798e12

_LAYERS, _WIDTH, _KV_WIDTH, _MLP_WIDTH, _VOCABULARY = 28, 3584, 512, 18944, 152064
_LAYER_WEIGHTS = _LAYERS * _WIDTH * (2 * _WIDTH + 2 * _KV_WIDTH + 3 * _MLP_WIDTH)
_HEAD_WEIGHTS = _VOCABULARY * _WIDTH
_TOKEN_BYTES = _LAYERS * 2 * _KV_WIDTH * 2

_BLOCKS, _FULL_BLOCKS, _TOWER_WIDTH, _TOWER_MLP_WIDTH, _WINDOW = 32, 4, 1280, 3420, 64
_PATCHES_PER_ROW = 4
_BLOCK_WEIGHTS = _BLOCKS * _TOWER_WIDTH * (4 * _TOWER_WIDTH + 3 * _TOWER_MLP_WIDTH)
_MERGER_WEIGHTS = _PATCHES_PER_ROW * _TOWER_WIDTH * (_PATCHES_PER_ROW * _TOWER_WIDTH + _WIDTH)


def step_s(rows: np.ndarray, contexts: np.ndarray) -> float:
    """Takes each sequence's rows in the step, and its context length after the step."""
    matmul_flops = 2 * (_LAYER_WEIGHTS * float(rows.sum()) + _HEAD_WEIGHTS * len(rows))
    matmuls = max(2 * (_LAYER_WEIGHTS + _HEAD_WEIGHTS) / _BYTES_PER_S, matmul_flops / _FLOPS)
    scores = rows * (contexts - (rows - 1) / 2)
    attention = np.maximum(
        contexts * (_TOKEN_BYTES / _BYTES_PER_S), scores * (4 * _LAYERS * _WIDTH / _FLOPS)
    )
    return matmuls + float(attention.sum())


def tower_s(rows: int) -> float:
    """For one picture that becomes `rows` tokens."""
    patches = _PATCHES_PER_ROW * rows
    scores = patches * (_FULL_BLOCKS * patches + (_BLOCKS - _FULL_BLOCKS) * _WINDOW)
    matmul_flops = 2 * (_BLOCK_WEIGHTS * patches + _MERGER_WEIGHTS * rows)
    return (matmul_flops + 4 * _TOWER_WIDTH * scores) / _FLOPS
