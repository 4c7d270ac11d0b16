"""Copies between the host and the stand-in, with the waits that CUDA makes for them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from benchmarks.host.stand_in import tensors
from benchmarks.host.stand_in.device import DEVICE
from benchmarks.host.stand_in.tensors import DeviceTensor, call, is_cuda

_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "empty_strided")
_FACTORIES += ("empty_like", "zeros_like", "ones_like", "full_like")
_READS = ("tolist", "item", "__int__", "__index__", "__float__", "__bool__")
_to, _empty, _parse_to = Tensor.to, torch.empty, torch._C._nn._parse_to

Fill = Callable[[Tensor], None]  # Gives values to a host tensor that is copied from the device.
_fill: Fill


def install(fill: Fill) -> None:
    global _fill
    _fill = fill
    _device_constructors()  # It caches the functions that `with torch.device` applies to.
    for name in _FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    Tensor.to, Tensor.is_pinned = _move, _is_pinned
    Tensor.cuda = lambda tensor, device=None, **options: _move(tensor, tensors.CUDA, **options)
    Tensor.pin_memory = lambda tensor: tensor if _is_pinned(tensor) else _pinned(tensor.clone())
    DeviceTensor.cpu = lambda tensor: _move(tensor, "cpu")
    DeviceTensor.record_stream = lambda tensor, stream: None
    for name in _READS:
        setattr(DeviceTensor, name, lambda tensor, name=name: getattr(tensor.cpu(), name)())
    tensors.TRANSFERS[Tensor.copy_] = _copy


def _factory(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(make)
    def factory(*arguments: Any, pin_memory: bool = False, **options: Any) -> Tensor:
        device = options.get("device")
        if is_cuda(device):
            return call(make, arguments, options)
        if device is not None and arguments and isinstance(arguments[0], DeviceTensor):
            arguments = arguments[0].meta, *arguments[1:]
        made = make(*arguments, **options)
        return _pinned(made) if pin_memory else made

    return factory


def _from_data(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(make)
    def factory(*arguments: Any, pin_memory: bool = False, **options: Any) -> Tensor:
        if is_cuda(options.get("device")):
            return _move(make(*arguments, **options | {"device": None}), tensors.CUDA)
        made = make(*arguments, **options)
        return _pinned(made) if pin_memory else made

    return factory


def _pinned(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_page_locked")


def _move(tensor: Tensor, *arguments: Any, copy: bool = False, **options: Any) -> Tensor:
    if arguments and isinstance(arguments[0], Tensor):
        arguments = arguments[0].device, arguments[0].dtype, *arguments[1:]
    device, dtype, non_blocking, _ = _parse_to(*arguments, **options)
    dtype = dtype or tensor.dtype
    if isinstance(tensor, DeviceTensor):
        if device is None or is_cuda(device):
            return call(_to, (tensor, dtype), {"copy": True} if copy else {})
        target = _empty(tensor.shape, dtype=dtype, device=device)
        _download(_pinned(target) if non_blocking else target, non_blocking)
        return target
    if not is_cuda(device):
        return _to(tensor, *arguments, copy=copy, **options)
    _upload(tensor, non_blocking)
    return call(_empty, (tensor.shape,), {"dtype": dtype, "device": tensors.CUDA})


def _copy(function: Callable, arguments: tuple, options: dict[str, Any]) -> Tensor:
    target, source, *rest = arguments
    non_blocking = rest[0] if rest else options.get("non_blocking", False)
    if not isinstance(target, DeviceTensor):
        _download(target, non_blocking)
    elif isinstance(source, Tensor) and not isinstance(source, DeviceTensor):
        _upload(source, non_blocking)
    else:
        call(function, arguments, options)
    return target


def _upload(source: Tensor, non_blocking: bool) -> None:
    if not (_is_pinned(source) and source.is_contiguous()):
        source.clone()  # The driver would copy it to pinned memory first.
    tensors.launch()
    if not non_blocking:
        DEVICE.wait()


def _download(target: Tensor, non_blocking: bool) -> None:
    tensors.launch()
    with DEVICE.overhead():  # A GPU writes to pinned memory without the CPU.
        _fill(target)
    if not _is_pinned(target):
        target.clone()
    if not (non_blocking and _is_pinned(target)):
        DEVICE.wait()
