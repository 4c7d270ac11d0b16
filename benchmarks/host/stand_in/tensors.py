"""Tensors on the stand-in. They have a shape, strides and a dtype, but no values.

torch's meta kernels give an op's result, but they are far slower than a CUDA launch. So each
distinct call runs on them once, as overhead, and later calls are looked up. To make that lookup
cheap, all tensors with one shape, strides and dtype are one object.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from benchmarks.host.stand_in.device import DEVICE

CUDA, META = torch.device("cuda", 0), torch.device("meta")

# These are read from a plain meta tensor, which is as fast as on a GPU.
_METADATA = (
    *("shape", "dtype", "ndim", "itemsize", "nbytes", "layout", "requires_grad", "size", "stride"),
    *("dim", "numel", "element_size", "is_contiguous", "is_floating_point", "storage_offset"),
    "data_ptr",
)
_ONE = torch.ones(1)
_empty_strided = torch.empty_strided


class DeviceTensor(Tensor):
    device, is_cuda, is_cpu, is_meta = CUDA, True, False, False
    meta: Tensor
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return TRANSFERS.get(function, call)(function, arguments, options or {})


for _name in _METADATA:
    setattr(DeviceTensor, _name, None)  # Hides torch's descriptor, so that an instance can set it.


class _Outcome(NamedTuple):
    result: Any
    is_launch: bool  # A view or an allocation launches no kernel.


TRANSFERS: dict[Callable, Callable] = {}  # The functions that may involve the host's memory.
_HASHABLE = {DeviceTensor, int, str, type(None), type(...), torch.dtype, torch.device, torch.Size}
_tensors: dict[tuple, DeviceTensor] = {}
_outcomes: dict[tuple, _Outcome] = {}


def like(tensor: Tensor) -> DeviceTensor:
    key = tensor.shape, tensor.stride(), tensor.dtype
    if key not in _tensors:
        with torch.inference_mode(False):
            meta = _empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
            made = Tensor._make_subclass(DeviceTensor, meta)
        vars(made).update({name: getattr(meta, name) for name in _METADATA}, meta=meta)
        _tensors[key] = made
    return _tensors[key]


def call(function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
    key = function, _frozen(arguments), (*options, _frozen(options.values())) if options else None
    if (outcome := _outcomes.get(key)) is None:
        with DEVICE.overhead():
            outcome = _outcomes[key] = _infer(function, arguments, options)
    # A real call on the CPU pays for torch's dispatcher and releases the GIL, as one on a GPU does.
    if outcome.is_launch:
        _ONE.neg()
        DEVICE.launch()
    else:
        _ONE.detach()
    return list(outcome.result) if type(outcome.result) is list else outcome.result


def launch(kernels: int = 1) -> None:
    """For a launch that does not go through torch's dispatcher. It still releases the GIL."""
    _ONE.detach()
    DEVICE.launch(kernels)


def is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, str) and device.startswith("cuda")


def _frozen(values: Any) -> tuple:
    return tuple([value if type(value) in _HASHABLE else _key(value) for value in values])


def _key(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return _frozen(value)
    if isinstance(value, slice):
        return slice, value.start, value.stop, value.step
    if isinstance(value, Tensor):
        return Tensor, value.shape, value.dtype
    return type(value), value  # 1, 1.0 and True are equal, but give different dtypes.


def _infer(function: Callable, arguments: tuple, options: dict[str, Any]) -> _Outcome:
    def on_meta(value: Any) -> Any:
        if isinstance(value, DeviceTensor):
            return value.meta.detach()
        if isinstance(value, Tensor) and value.dim():
            return value.to(META)
        return META if is_cuda(value) else value

    with torch.inference_mode(False), torch.no_grad():
        arguments, options = tree_map(on_meta, (arguments, options))
        inputs = _tensors_in((arguments, options))
        inputs = [tensor for tensor in inputs if tensor.is_meta]
        before = [(tensor._version, tensor.shape) for tensor in inputs]
        result = function(*arguments, **options)
    if [shape for _, shape in before] != [tensor.shape for tensor in inputs]:
        raise NotImplementedError(f"The stand-in cannot change a shape in place: {function}")
    has_written = before != [(tensor._version, tensor.shape) for tensor in inputs]
    storages = {tensor.untyped_storage() for tensor in inputs}
    is_new = any(tensor.untyped_storage() not in storages for tensor in _tensors_in(result))
    is_launch = has_written or (is_new and "empty" not in getattr(function, "__name__", ""))
    return _Outcome(tree_map_only(Tensor, like, result), is_launch)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
