"""Fills transformers' vision modules with weights, and puts their heavy parts on our kernels."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedConfig

from tandem_compute.cpu_flags import cpu_has
from tandem_compute.loading.weights import Weights, with_progress
from tandem_compute.native.ops import NativeOps
from tandem_compute.native.panels import Precision
from tandem_compute.ops import Activation, Ops
from tandem_encoder.families.common.attention import Attention
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.processor import Normalisation

log = logging.getLogger(__name__)

Read = Callable[..., Tensor]  # As Weights.read.


class ModuleLoader:
    """Modules are loaded in the order that they run, each onto the device that has been reached."""

    def __init__(
        self, weights: Weights, ops: Ops, devices: Devices, read: Read | None = None
    ) -> None:
        """`read` is for tensors stored under other names."""
        self._read = read or weights.read
        self._devices = devices or [ops.device]
        self._device = self._devices[0]
        self.layer_devices: list[torch.device] = []
        self._dtype = _activation_dtype(weights, self._device)
        self._kernels = ops if isinstance(ops, NativeOps) and self._dtype == torch.float32 else None
        self._linear_dtype = weights.dtype
        if self._device.type == "cpu" and self._dtype == torch.bfloat16:
            log.info("The tower runs on torch instead, for this CPU's matrix units")
        kernels, kernel = self._kernels, None
        if kernels and weights.dtype == torch.bfloat16 and kernels.precision is not Precision.BF16:
            kernel = kernels.attention_in_windows
        self.attention = Attention(kernel)

    def through_layers(self, count: int) -> Iterator[int]:
        """Gives each device an equal run of layers."""
        for index in with_progress(range(count), "tower layers"):
            self._device = self._devices[index * len(self._devices) // count]
            self.layer_devices.append(self._device)
            yield index

    def use_our_attention(self, config: PreTrainedConfig) -> None:
        """For a tower in which every patch of a unit attends to every other."""
        AttentionInterface.register("tandem", self.attention.for_transformers)
        config._attn_implementation = "tandem"

    def fusing(self, config: Any, module: nn.Module, linear: str, activation: str) -> set[str]:
        """Takes an activation out of `module` if the linear layer before it can apply it."""
        if not self._kernels or config.hidden_act != "gelu_pytorch_tanh":
            return set()
        module.set_submodule(activation, nn.Identity())
        return {linear}

    def load(self, module: nn.Module, prefix: str, with_gelu: Collection[str] = ()) -> None:
        """Fills a module a tensor at a time, so that loading takes little more than the result."""
        for name, child in list(module.named_modules()):
            path = f"{prefix}{name}." if name else prefix
            if isinstance(child, nn.Linear):
                activation = Activation.GELU_TANH if name in with_gelu else Activation.IDENTITY
                module.set_submodule(name, self.linear(child, path, activation))
                continue
            for leaf, empty in list(child.named_parameters(recurse=False)):
                value = self._tensor(path + leaf, empty)
                child.register_parameter(leaf, nn.Parameter(value, requires_grad=False))
        module.eval()

    def _tensor(self, name: str, empty: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._read(name, *empty.shape).to(self._device, dtype or self._dtype)

    def linear(
        self, empty: Any, prefix: str, activation: Activation = Activation.IDENTITY
    ) -> nn.Module:
        """Also from a convolution whose stride is its size, for patches that come flattened."""
        weight = self._tensor(f"{prefix}weight", empty.weight, self._linear_dtype).flatten(1)
        bias = None if empty.bias is None else self._tensor(f"{prefix}bias", empty.bias)
        return self._linear(weight, bias, activation)

    def side_by_side(self, empty: nn.Linear, prefixes: Sequence[str]) -> nn.Module:
        """Linear layers of one shape and with biases as one, so that their input is read once."""
        weights = [self._tensor(f"{p}weight", empty.weight, self._linear_dtype) for p in prefixes]
        biases = [self._tensor(f"{p}bias", empty.bias) for p in prefixes]
        return self._linear(torch.cat(weights), torch.cat(biases), Activation.IDENTITY)

    def _linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> nn.Module:
        """The module takes its input, and perhaps a residual to add."""
        if self._kernels:
            return _Function(_by_rows(self._kernels.linear(weight, bias, activation)))

        def on_torch(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = functional.linear(x, weight.to(x.dtype), bias)
            return out if residual is None else residual + out

        return _Function(on_torch)

    def layer_norm(self, empty: nn.LayerNorm, prefix: str) -> nn.Module:
        if not self._kernels:
            self.load(empty, prefix)
            return empty
        weight, bias = (self._tensor(prefix + leaf, empty.weight) for leaf in ("weight", "bias"))
        kernel = partial(self._kernels.layer_norm, weight=weight, bias=bias, epsilon=empty.eps)
        return _Function(_by_rows(kernel))

    def normaliser(self, normalisation: Normalisation) -> Callable[[Tensor], Tensor]:
        """Works on the first device, so that pixels travel there in 8 bits."""
        mean, std = torch.tensor([normalisation.mean, normalisation.std]).to(self._devices[0])
        white, dtype = 1 / normalisation.scale, self._dtype
        return lambda levels: (levels / white).sub_(mean).div_(std).to(dtype)


def _activation_dtype(weights: Weights, device: torch.device) -> torch.dtype:
    # Matrix units outrun any vector kernel, and torch reaches them through oneDNN.
    has_matrix_units = cpu_has("amx_bf16")
    stays_on_torch = device.type != "cpu" or (has_matrix_units and not weights.quantization)
    is_widened = weights.dtype == torch.bfloat16 and not stays_on_torch
    return torch.float32 if is_widened else weights.dtype


def _by_rows(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(*inputs: Tensor) -> Tensor:
        out = kernel(*(x.flatten(0, -2).contiguous() for x in inputs))
        return out.view(*inputs[0].shape[:-1], -1)

    return apply


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function(*inputs)


def prefix_of(weights: Weights, prefixes: Sequence[str], tensor: str) -> str:
    """The spelling that this checkpoint uses. If it has neither, errors name the first."""
    return next((prefix for prefix in prefixes if prefix + tensor in weights), prefixes[0])
