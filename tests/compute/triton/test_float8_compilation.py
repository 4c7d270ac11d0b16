"""Compiles the FP8 matmul for GPUs with and without FP8 instructions."""

import pytest
import torch

from tandem_compute.gpu.ops import TritonOps
from tandem_compute.matrices import Float8
from tandem_compute.ops import Routing
from tests.compute.triton.mock_gpus import A10_AND_L4_SHARED_BYTES, A100, H100, T4, compiling_for

META = torch.device("meta")


def float8(outputs, inputs):
    codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=META)
    return Float8(codes, torch.empty(outputs, inputs // 128, device=META), 128)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [T4, A100, H100], ids=["sm_75", "sm_80", "sm_90"])
def test_layers_and_experts_compile_within_the_cards_shared_memory(gpu):
    dtype = torch.float16 if gpu is T4 else torch.bfloat16
    with compiling_for(gpu, each_tiling_once=True) as compiled:
        ops = TritonOps(META, dtype, deterministic=False)
        linear = ops.linear(float8(4096, 2048))
        routing = Routing(torch.zeros(16, device=META), 8, True, 1, softmax=True)
        experts = ops.experts(routing, [(float8(1536, 2048), float8(2048, 768))] * 16)
        for rows in (1, 16, 200, 2000):
            x = torch.empty(rows, 2048, dtype=dtype, device=META)
            linear(x)
            experts(x, torch.empty(rows, 16, device=META), None)
    room = min(gpu.shared_bytes, A10_AND_L4_SHARED_BYTES) if gpu is A100 else gpu.shared_bytes
    assert max(kernel.metadata.shared for kernel in compiled) <= room
