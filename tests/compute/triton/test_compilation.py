"""Compiles the kernels of real models' steps for several GPUs, without running them."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton

from tandem_compute.devices import Hardware
from tandem_compute.gpu import norm
from tandem_compute.gpu.attention import attention_kernels, cache_kernels
from tandem_compute.gpu.device import LATE_COMPILATION, warn_of_compilations
from tandem_compute.gpu.matmul import experts, matmul_kernels
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import DeltaShape
from tandem_compute.ranks import Ranks
from tandem_core.errors import StartupError
from tandem_core.model.state_slots import StateSlots
from tandem_decoder.model.architecture import DeltaConfig, MoeConfig, Rope, TensorNames
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.sampling import gpu as gpu_sampler
from tandem_decoder.worker import warm_up
from tandem_decoder.worker.runner import execute
from tests.compute.triton.mock_gpus import (
    A10_AND_L4_SHARED_BYTES,
    A100,
    H100,
    T4,
    compiling_for,
    recording_variants,
)
from tests.support.kernels import gated_delta
from tests.support.kernels.draws import draw_of
from tests.support.kernels.operands import batch_of
from tests.support.models.random_decoders import QWEN_7B, RandomWeights, extents_of, plan_of

META = torch.device("meta")
DENSE = replace(QWEN_7B, layers=1)
# GLM-4.5V's layers, with Qwen3-VL's head norms and GLM-4.1V's sandwich norms thrown in.
EXPERTS = replace(
    DENSE,
    width=4096,
    heads=96,
    kv_heads=8,
    vocabulary=151552,
    rope=Rope(1e4, axes=(0,) * 32),
    names=TensorNames(
        "model.", head_norms=("q_norm", "k_norm"), after_mlp_norm="post_mlp_layernorm"
    ),
    mixture=MoeConfig(0, 128, 8, expert_width=1408, shared_width=1408, normalises=True, scale=1),
)
SMOLVLM = replace(
    DENSE,
    width=576,
    mlp_width=1536,
    heads=9,
    kv_heads=3,
    head_dim=64,
    vocabulary=49280,
    rope=Rope(1e5, axes=(0,) * 32),
)
WIDE_HEADS = replace(SMOLVLM, heads=4, kv_heads=2, head_dim=256)
# One layer of each kind, from Qwen3.5-27B.
HYBRID = replace(
    DENSE,
    layers=2,
    width=5120,
    mlp_width=17408,
    heads=24,
    head_dim=256,
    rope=Rope(1e7, axes=(0,) * 32),
    delta=DeltaConfig(frozenset([0]), DeltaShape(16, 48, 128, 128, 4)),
    gates_attention=True,
)
GPUS = pytest.mark.parametrize("gpu", [T4, A100, H100], ids=["sm_75", "sm_80", "sm_90"])


def decodes(count, length=700):
    return [range(length, length + 1)] * count


def model_on(gpu, arch, *, group=1, dtype=None, cache=None, ranks=1, **switches):
    dtype = dtype or (torch.float16 if gpu is T4 else torch.bfloat16)
    ops = TritonOps(META, dtype, **{"deterministic": False} | switches)
    model = Transformer(arch, RandomWeights(dtype, META, group), ops, Ranks(0, ranks))
    model.allocate_cache(20_000, cache or dtype, state_slots=256 if arch.delta else 0)
    return model


def run(model, *steps):
    for ranges in steps:
        extents = extents_of(ranges, max(tokens.stop for tokens in ranges))
        for slot, extent in enumerate(extents if model.state_slots else ()):
            extent.state = StateSlots(slot, slot)
        execute(model, plan_of(extents), [])


def distinct(compiled):
    return {kernel.hash: kernel for kernel in compiled}


@pytest.mark.slow
@GPUS
def test_every_kernel_compiles_within_the_cards_shared_memory(gpu):
    mixed = [range(2000), *decodes(1)]
    with compiling_for(gpu, each_tiling_once=True) as compiled:
        run(model_on(gpu, DENSE), decodes(1), decodes(200), mixed)
        run(model_on(gpu, DENSE, group=128), decodes(1), *map(decodes, (16, 32, 200)), mixed)
        run(model_on(gpu, EXPERTS, cache=torch.int8, ranks=4), decodes(1), decodes(32), mixed)
        run(model_on(gpu, EXPERTS, group=64, cache=torch.int8, ranks=4), decodes(1), mixed)
        run(model_on(gpu, SMOLVLM, dtype=torch.float32), mixed)
        run(model_on(gpu, WIDE_HEADS), mixed)
        run(model_on(gpu, WIDE_HEADS, deterministic=True), mixed)
        run(model_on(gpu, WIDE_HEADS, cache=torch.int8, flash_prefill=gpu is not T4), mixed)
        run(model_on(gpu, WIDE_HEADS, dtype=torch.float32), mixed)
        run(model_on(gpu, SMOLVLM, max_triton_rows=64), *map(decodes, (16, 32, 64)))

    room = min(gpu.shared_bytes, A10_AND_L4_SHARED_BYTES) if gpu is A100 else gpu.shared_bytes
    for kernel in distinct(compiled).values():
        assert f".target sm_{gpu.capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= room, kernel.name
        assert not re.search(r"\.tf32|\batom\.|\bred\.", kernel.asm["ptx"]), kernel.name
    unused = {"gather_context"} if gpu is T4 else set()
    assert {kernel.name for kernel in compiled} | unused == {
        name
        for module in (attention_kernels, cache_kernels, experts, norm, matmul_kernels)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and value.module == module.__name__
        and not name.startswith("_")
    }


@pytest.mark.slow
@GPUS
def test_a_gated_delta_layer_runs_the_same_three_kernels_in_any_step(gpu):
    shape, dtype = HYBRID.delta.shape, torch.float16 if gpu is T4 else torch.bfloat16
    with compiling_for(gpu) as compiled:
        ops = TritonOps(META, dtype, deterministic=False)
        layer, cache = (
            gated_delta.random_layer(shape, META),
            gated_delta.poisoned_states(shape, META),
        )
        forward = gated_delta.forward_of(ops, layer, cache, dtype)
        for step in (*gated_delta.mixed_steps(2000), [gated_delta.extent(5, 6, 0)]):
            batch = batch_of(step, 8)
            x = torch.empty(len(batch.slots), sum(gated_delta.widths_of(shape)), device=META)
            forward(x, batch)
    kernels = distinct(compiled).values()
    assert [each.name for each in kernels] == ["convolve", "apply_delta_rule", "normalise_and_gate"]
    assert all(kernel.metadata.shared <= T4.shared_bytes for kernel in kernels)


@pytest.mark.slow
@GPUS
def test_deterministic_steps_run_the_same_machine_code_whatever_the_batch(gpu, monkeypatch):
    """The compiler chooses the order of sums, which tests in the interpreter cannot check."""
    monkeypatch.delattr(torch, "mm")
    monkeypatch.delattr(torch.nn.functional, "linear")
    with compiling_for(gpu) as compiled:
        model = model_on(gpu, EXPERTS, group=128, ranks=4, deterministic=True)
        kernels = []
        for ranges in (decodes(1), decodes(16), [range(5, 22)], [range(2000), *decodes(3)]):
            compiled.clear()
            run(model, ranges)
            kernels.append(set(distinct(compiled)))
    assert kernels[0] and all(each == kernels[0] for each in kernels)
    assert max(kernel.metadata.shared for kernel in compiled) <= min(
        gpu.shared_bytes, A10_AND_L4_SHARED_BYTES
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "arch", "group", "max_tokens", "max_sequences"),
    [
        (H100, DENSE, 1, 2048, 256),
        (H100, DENSE, 128, 2048, 64),
        (H100, EXPERTS, 1, 2048, 64),
        (A100, EXPERTS, 64, 300, 5),
        (T4, DENSE, 128, 100, 3),
        (H100, HYBRID, 1, 300, 70),
    ],
    ids=["dense", "AWQ", "experts", "AWQ experts in small steps", "AWQ on a T4", "states"],
)
def test_no_step_compiles_or_captures_after_the_warm_up(
    gpu, arch, group, max_tokens, max_sequences
):
    # Every count up to 40, and then those on both sides of each multiple of 64.
    counts = {*range(2, 41), *range(64, max_tokens, 64), *range(65, max_tokens, 64), max_tokens}
    with recording_variants(gpu) as variants:
        model = model_on(gpu, arch, group=group)
        warm_up.compile_kernels(model, max_tokens, max_sequences)
        warm, graphs = set(variants), set(model._compiled._graphs)
        for rows in counts:
            answers = min(rows - 2, rows * 7 % max_sequences)
            run(model, [range(5, 5 + rows - answers), *decodes(answers, length=rows)])
    assert len(warm) > 10
    assert variants == warm
    assert set(model._compiled._graphs) == graphs


@pytest.mark.slow
@GPUS
def test_the_sampler_compiles_two_kernels_for_all_requests(gpu):
    logits, allowed = torch.empty(3, DENSE.vocabulary, device=META), np.ones(DENSE.vocabulary, bool)
    with compiling_for(gpu) as compiled, mock.patch.object(gpu_sampler, "_Download"):
        sampler = gpu_sampler.GpuSampler(META, DENSE.vocabulary, 3)
        sampler(logits[:1], [draw_of()])
        sampler(logits[:1], [draw_of(repetition_penalty=2)])
        sampler(logits, [draw_of(temperature=1, top_p=0.5, allowed=allowed) for _ in range(3)])
    kernels = distinct(compiled).values()
    assert sorted(kernel.name for kernel in kernels) == ["adjust_scores", "choose_tokens"]
    assert all(kernel.metadata.shared <= T4.shared_bytes for kernel in kernels)


def test_a_kernel_that_the_warm_up_missed_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", None)
    with compiling_for(H100, reuses_kernels=False):
        ops = TritonOps(META, torch.bfloat16, deterministic=False)

        def norm_of(width):
            ops.rms_norm(torch.empty(1, width, device=META), torch.empty(width, device=META), 1e-6)

        norm_of(64)
        warn_of_compilations()
        for width in (64, 32, 32):
            norm_of(width)
    assert caplog.messages == [f"{LATE_COMPILATION}: normalise_rows"]


@pytest.mark.parametrize(
    ("gpu", "dtype", "remedy"),
    [(T4, torch.bfloat16, "--dtype float16"), (replace(T4, capability=70), torch.float16, "sm_75")],
)
def test_a_card_that_cannot_run_the_kernels_is_refused(gpu, dtype, remedy):
    with compiling_for(gpu), pytest.raises(StartupError, match=remedy):
        TritonOps(META, dtype, deterministic=False)


@pytest.mark.parametrize(
    ("gpu", "switches", "cause"),
    [
        (T4, {"flash_prefill": True}, "needs an A100"),
        (H100, {"flash_prefill": True, "deterministic": True}, "--deterministic uses only"),
        (H100, {"max_triton_rows": 0, "deterministic": True}, "--deterministic uses only"),
    ],
)
def test_a_switch_that_cannot_take_effect_is_refused(gpu, switches, cause):
    with compiling_for(gpu), pytest.raises(StartupError, match=cause):
        model_on(gpu, SMOLVLM, **switches)


@pytest.mark.parametrize("switch", [{"flash_prefill": True}, {"max_triton_rows": 0}])
def test_a_cpu_refuses_the_switches(switch):
    with pytest.raises(StartupError, match="need a GPU"):
        Hardware.choose("cpu", "auto").ops("auto", 1, deterministic=False, **switch)
