"""Whole steps on fake CUDA tensors, which have a device and a shape but no values."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import Extent
from tandem_compute.ranks import Ranks
from tandem_core.model.state_slots import StateSlots
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.model.architecture import MoeConfig, TensorNames
from tandem_decoder.model.transformer import NO_TOKEN, Transformer
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.worker import warm_up
from tandem_decoder.worker.runner import execute, new_sampler
from tests.compute.triton.mock_gpus import without_pinning_or_graphs
from tests.gpu.decoding import BLOCKS, SINGLE_RANK, STATE_SLOTS, sequences, step
from tests.support.kernels.operands import batch_of
from tests.support.models.random_decoders import TINY, TINY_HYBRID, RandomWeights, plan_of

GPU, HOST, META = torch.device("cuda", 1), torch.device("cpu"), torch.device("meta")
ARCH = replace(
    TINY,
    layers=2,
    planes=2,
    names=TensorNames("model.", head_norms=("q_norm", "k_norm")),
    mixture=MoeConfig(1, 4, 2, expert_width=32, shared_width=32, normalises=True, scale=1),
)


class HostSync(Exception):
    pass


class NoHostSync(TorchDispatchMode):
    """Raises on a host sync. The only transfers allowed are asynchronous copies."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        if op is torch.ops.aten._local_scalar_dense.default and tensors[0].device == GPU:
            raise HostSync(op)
        result = op(*arguments, **options)
        tensors += [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        is_mixed = len({x.device for x in tensors if x.dim()}) > 1
        is_asynchronous = options.get("non_blocking") or any(x is True for x in arguments[1:])
        if is_mixed and not is_asynchronous:
            raise HostSync(op)
        return result


class FakeOnlyOnGpu(TorchFunctionMode):
    """Keeps the host's tensors real, because numpy reads them.

    It also runs indexing on the meta device. Otherwise that needs CUDA, which a CPU build lacks.
    """

    def __torch_function__(self, function, types, arguments=(), options=None):
        leaves = tree_leaves((arguments, options))
        if not any(
            isinstance(x, FakeTensor) or (type(x) is type(GPU) and x == GPU) for x in leaves
        ):
            with unset_fake_temporarily():
                return function(*arguments, **options or {})
        arguments = _moved(arguments, HOST, HOST)
        try:
            return function(*arguments, **options or {})
        except RuntimeError as error:
            if "not linked with support for cuda" not in str(error):
                raise
        result = function(*_moved(arguments, GPU, META), **options or {})
        return _moved(result, META, GPU)


def _moved(values, source, target):
    """Replaces the tensors on `source` with fake ones on `target`."""

    def move(x):
        if x.device != source:
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=target)

    return tree_map_only(torch.Tensor, move, values)


@pytest.fixture
def launches(monkeypatch):
    names, current = [], [0]

    def run(kernel, *arguments, **constants):
        assert current == [GPU.index]
        assert {x.device for x in arguments if isinstance(x, torch.Tensor)} == {GPU}
        names.append(kernel.__name__)

    properties = SimpleNamespace(major=8, minor=0, multi_processor_count=108)
    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "set_device", lambda to: current.__setitem__(0, to.index))
    monkeypatch.setattr(torch, "from_numpy", unset_fake_temporarily()(torch.from_numpy))
    with without_pinning_or_graphs(), FakeTensorMode(), FakeOnlyOnGpu():
        yield names


def loaded(group_size=1, arch=ARCH, dtype=torch.bfloat16, ranks=SINGLE_RANK, **switches):
    ops = TritonOps(GPU, dtype, deterministic=False, **switches)
    model = Transformer(arch, RandomWeights(dtype, "cpu", group_size), ops, ranks)
    model.allocate_cache(BLOCKS, torch.int8, STATE_SLOTS if arch.delta else 0)
    return model


@pytest.mark.parametrize(("group_size", "flash_prefill"), [(1, False), (32, True)])
def test_a_step_mixes_no_devices_and_reads_nothing_back(launches, group_size, flash_prefill):
    model, running = loaded(group_size, flash_prefill=flash_prefill), sequences()
    with NoHostSync():
        for batch in (running, running, running[:1]):
            logits = step(model, batch)
            assert (logits.device, logits.shape) == (GPU, (len(batch), ARCH.vocabulary))
            for sequence in batch:
                sequence.token_ids.append(0)
    assert {"attend", "merge_splits", "multiply_vectors", "group_by_expert"} <= set(launches)
    assert ("gather_context" in launches) == flash_prefill


def test_restoring_and_saving_a_state_reads_nothing_back(launches):
    model = loaded(arch=TINY_HYBRID)
    with NoHostSync():
        logits = execute(model, plan_of([Extent(3, 9, [0], StateSlots(2, 0, [(5, 3)]))]), [])
    assert logits.device == GPU
    assert {"apply_delta_rule", "gate_rows"} <= set(launches)


def test_without_graphs_a_step_launches_its_kernels_and_captures_nothing(launches):
    with mock.patch("tandem_compute.gpu.ops.CudaCapture") as capture:
        step(loaded(uses_graphs=False), sequences())
    assert "attend" in launches and not capture.called


@pytest.mark.parametrize(
    ("dtype", "sandwich_norm", "reduced_dtype"),
    [
        (torch.bfloat16, "post_mlp_layernorm", torch.bfloat16),
        (torch.float16, None, torch.float16),
        (torch.float16, "post_mlp_layernorm", torch.float32),
    ],
)
def test_layers_cast_nothing_and_reduce_in_16_bits(launches, dtype, sandwich_norm, reduced_dtype):
    reduced, ops = [], []

    class TwoRanks(Ranks):
        def all_reduce(self, x):
            reduced.append(x.dtype)
            return x

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            ops.append(op)
            return op(*arguments, **options or {})

    arch = replace(TINY, layers=2, names=TensorNames("model.", after_mlp_norm=sandwich_norm))
    model = loaded(arch=arch, dtype=dtype, ranks=TwoRanks(0, 2))
    x, batch = torch.empty(20, arch.width, device=GPU), batch_of([Extent(0, 20, [0, 1])], 8)
    with Recording():
        logits = model.logits(model.forward(x, batch))
    assert reduced == [reduced_dtype] * 4
    assert logits.dtype == torch.float32
    assert torch.ops.aten.mm.dtype in ops
    assert not {torch.ops.aten._to_copy.default, torch.ops.aten.constant_pad_nd.default} & set(ops)


def test_embeddings_are_reduced_in_16_bits_and_enter_the_layers_in_float32(launches):
    reduced, entered = [], []

    class TwoRanks(Ranks):
        def all_reduce(self, x):
            reduced.append(x.dtype)
            return x

    def layers(x, batch, *deeper_planes):
        entered.extend(plane.dtype for plane in (x, *deeper_planes))
        return x

    model = loaded(ranks=TwoRanks(0, 2))
    model._compiled = layers
    plan = plan_of([Extent(0, 2, [0])])
    plan.token_ids[0] = NO_TOKEN
    execute(model, plan, [])
    assert (reduced, entered) == ([torch.bfloat16], [torch.float32] * ARCH.planes)


def test_the_head_is_one_matmul_for_all_rows(launches):
    model, rows = loaded(), []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.overloadpacket is torch.ops.aten.mm:
                rows.append(len(arguments[0]))
            return op(*arguments, **options or {})

    with Recording():
        model.logits(torch.empty(256, ARCH.width, device=GPU))
    assert rows == [256]


def test_the_next_step_is_launched_before_any_wait_for_the_sampler(launches, monkeypatch):
    model, running = loaded(), sequences()
    sampling = Sampling(
        temperature=1, top_k=3, top_logprobs=2, repetition_penalty=2, logit_bias={1: 1}
    )
    allowed = np.ones(ARCH.vocabulary, bool)
    draws = [Draw(sampling, 0, sequence, allowed) for sequence in running]

    def read(tensor):
        assert tensor.device.type == "cpu" and launches[-1] == "wait"
        return [[0] * tensor.shape[1] if tensor.dim() > 1 else 0] * len(tensor)

    event = SimpleNamespace(record=lambda: None, synchronize=lambda: launches.append("wait"))
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(FakeTensor, "tolist", read)
    with NoHostSync():
        warm_up.largest_step(model, torch.bfloat16, 300, 4)
        warm_up.compile_kernels(model, 20, 4)
        launches.clear()
        sampled = new_sampler(model, len(draws))(step(model, running), draws)
        for row, sequence in enumerate(running):
            sequence.add_placeholder(row)
        step(model, running, sampled=sampled.on_gpu)
        assert "wait" not in launches and {"adjust_scores", "choose_tokens"} <= set(launches)
        assert [len(token.top_logprobs) for token in sampled.wait()] == [2, 2, 2]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: torch.ones(2).to(GPU),
        lambda x: x[torch.tensor([0, 1])],
    ],
    ids=["item", "download", "blocking upload", "indices on the host"],
)
def test_the_check_sees_each_kind_of_wait(launches, fault):
    with NoHostSync(), pytest.raises(HostSync):
        fault(torch.ones(2, device=GPU))
