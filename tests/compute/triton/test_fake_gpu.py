"""Whole steps on fake CUDA tensors, which have a device and a shape but no values."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ranks import Ranks
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.model.architecture import MoeConfig, TensorNames
from tandem_decoder.model.rotary import Rotary
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.worker import warm_up
from tandem_decoder.worker.runner import new_sampler
from tests.compute.triton.mock_gpus import without_pinning_or_graphs
from tests.gpu.decoding import BLOCKS, sequences, step
from tests.support.models.random_decoders import TINY, RandomWeights

GPU, META = torch.device("cuda", 1), torch.device("meta")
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


class IndexingOnMeta(TorchFunctionMode):
    """Runs indexing on the meta device. Otherwise it needs CUDA, which a CPU build lacks."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        try:
            return function(*arguments, **options or {})
        except RuntimeError as error:
            if "not linked with support for cuda" not in str(error):
                raise
        result = function(*_moved(arguments, GPU, META), **options or {})
        return _moved(result, META, GPU)


def _moved(values, source, target):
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
    rotary = Rotary(ARCH)  # Its tables are real, and stay on the host.
    monkeypatch.setattr("tandem_decoder.model.transformer.Rotary", lambda _: rotary)
    with without_pinning_or_graphs(), FakeTensorMode(), IndexingOnMeta():
        yield names


def loaded(group_size=1):
    weights = RandomWeights(torch.bfloat16, "cpu", group_size)
    model = Transformer(ARCH, weights, TritonOps(GPU, weights.dtype, deterministic=False), Ranks())
    model.allocate_cache(BLOCKS, torch.int8)
    return model


@pytest.mark.parametrize("group_size", [1, 32])
def test_a_step_mixes_no_devices_and_reads_nothing_back(launches, group_size):
    model, running = loaded(group_size), sequences()
    with NoHostSync():
        for batch in (running, running, running[:1]):
            logits = step(model, batch)
            assert (logits.device, logits.shape) == (GPU, (len(batch), ARCH.vocabulary))
            for sequence in batch:
                sequence.token_ids.append(0)
    assert {"attend", "merge_splits", "multiply_vectors", "group_by_expert"} <= set(launches)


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
