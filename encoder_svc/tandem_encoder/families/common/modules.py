"""Loads weights into transformers' vision modules, and moves their slow parts to our kernels."""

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
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common.attention import Attention
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.processor import Normalisation

log = logging.getLogger(__name__)

Read = Callable[..., Tensor]  # Has the signature of Weights.read.


class FusedOps(ReferenceOps):
    """Asks a tower for its fused GPU kernels. A tower that has none uses torch's."""

    name = "triton"


class ModuleLoader:
    """Load modules in the order in which they run. Each goes to the latest layer's device."""

    def __init__(
        self, weights: Weights, ops: Ops, devices: Devices, read: Read | None = None
    ) -> None:
        """`read` replaces `weights.read`, for a checkpoint that has other tensor names."""
        self._read = read or weights.read
        self._devices = devices or [ops.device]
        self._device = self._devices[0]
        self.layer_devices: list[torch.device] = []
        self._dtype = _activation_dtype(weights, self._device)
        self._kernels = ops if isinstance(ops, NativeOps) and self._dtype == torch.float32 else None
        self._linear_dtype = weights.dtype
        if self._device.type == "cpu" and self._dtype == torch.bfloat16:
            log.info("The tower runs on torch instead, for this CPU's matrix units")
        kernels = self._kernels
        if kernels and weights.dtype == torch.bfloat16 and kernels.precision is not Precision.BF16:
            self.attention = Attention(kernels.attention_in_windows)
        else:
            self.attention = Attention(None)

    def place_layers(self, count: int) -> Iterator[int]:
        """Yields each layer's index and switches to its device. Devices get equal shares."""
        for index in with_progress(range(count), "tower layers"):
            self._device = self._devices[index * len(self._devices) // count]
            self.layer_devices.append(self._device)
            yield index

    def use_our_attention(self, config: PreTrainedConfig) -> None:
        """For a tower in which every patch of a unit attends to every other."""
        AttentionInterface.register("tandem", self.attention.for_transformers)
        config._attn_implementation = "tandem"

    def fuse_gelu(self, config: Any, module: nn.Module, linear: str, activation: str) -> set[str]:
        """Removes the GELU from `module` if our kernel can apply it. Pass the result to `load`."""
        if not self._kernels or config.hidden_act != "gelu_pytorch_tanh":
            return set()
        module.set_submodule(activation, nn.Identity())
        return {linear}

    def load(self, module: nn.Module, prefix: str, with_gelu: Collection[str] = ()) -> None:
        """Reads one tensor at a time, so loading needs little more memory than the weights."""
        for name, child in list(module.named_modules()):
            path = f"{prefix}{name}." if name else prefix
            if isinstance(child, nn.Linear):
                activation = Activation.GELU_TANH if name in with_gelu else Activation.IDENTITY
                module.set_submodule(name, self.linear(child, path, activation))
                continue
            for leaf, empty in list(child.named_parameters(recurse=False)):
                value = self.tensor(path + leaf, empty)
                child.register_parameter(leaf, nn.Parameter(value, requires_grad=False))
        module.eval()

    def tensor(self, name: str, empty: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._read(name, *empty.shape).to(self._device, dtype or self._dtype)

    def linear(
        self, empty: Any, prefix: str, activation: Activation = Activation.IDENTITY
    ) -> nn.Module:
        """`empty` can also be a convolution with stride = kernel size, for flattened patches."""
        weight = self.tensor(f"{prefix}weight", empty.weight, self._linear_dtype).flatten(1)
        bias = None if empty.bias is None else self.tensor(f"{prefix}bias", empty.bias)
        return self._linear(weight, bias, activation)

    def merged_linear(self, empty: nn.Linear, prefixes: Sequence[str]) -> nn.Module:
        """Merges linear layers that have one shape and biases, so their input is read once."""
        weights = [self.tensor(f"{p}weight", empty.weight, self._linear_dtype) for p in prefixes]
        biases = [self.tensor(f"{p}bias", empty.bias) for p in prefixes]
        return self._linear(torch.cat(weights), torch.cat(biases), Activation.IDENTITY)

    def _linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> nn.Module:
        """The returned module takes an input, and optionally a residual to add to the output."""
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
        weight, bias = (self.tensor(prefix + leaf, empty.weight) for leaf in ("weight", "bias"))
        kernel = partial(self._kernels.layer_norm, weight=weight, bias=bias, epsilon=empty.eps)
        return _Function(_by_rows(kernel))

    def normaliser(self, normalisation: Normalisation) -> Callable[[Tensor], Tensor]:
        """Normalises on the first device, so that pixels are copied there as uint8."""
        mean, std = torch.tensor([normalisation.mean, normalisation.std]).to(self._devices[0])
        white, dtype = 1 / normalisation.scale, self._dtype
        return lambda levels: (levels / white).sub_(mean).div_(std).to(dtype)


def _activation_dtype(weights: Weights, device: torch.device) -> torch.dtype:
    """Our CPU kernels take float32 activations for bfloat16 weights."""
    # AMX is faster than any vector kernel, and torch uses it through oneDNN.
    has_matrix_units = cpu_has("amx_bf16")
    stays_on_torch = device.type != "cpu" or (has_matrix_units and not weights.quantization)
    if weights.dtype == torch.bfloat16 and not stays_on_torch:
        return torch.float32
    return weights.dtype


def _by_rows(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapts a kernel that takes 2-D inputs to inputs with any leading dimensions."""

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
    """The prefix under which the checkpoint has `tensor`. If none has it, the first prefix."""
    return next((prefix for prefix in prefixes if prefix + tensor in weights), prefixes[0])
