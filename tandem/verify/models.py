"""Loads a checkpoint into transformers, in little more memory than the checkpoint's files take.

Decoder layers are kept as they are stored, in 16 bits or quantised. A layer is converted to the
compute dtype and moved to the device only while it runs.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from tandem.verify import original_internvl
from tandem_compute.loading.adapter import AdaptedTensor
from tandem_compute.loading.dry_run import tier_of
from tandem_compute.loading.formats.base import FourBitFormat
from tandem_compute.loading.stacks import dequantized_stack
from tandem_compute.loading.weights import Weights
from tandem_compute.matrices import Matrix, dense
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json

# Excludes experts. transformers stacks them in one parameter, so they are dequantised at load.
_IN_LAYER = re.compile(r"\.layers\.(?!.*\.experts\.)(\d+)\.(.+)")
_CPU = torch.device("cpu")


def load(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device = _CPU) -> Any:
    tensors = _read(checkpoint)
    if checkpoint.config["model_type"] == original_internvl.MODEL_TYPE:
        config = original_internvl.config_of(checkpoint)
        tensors = original_internvl.convert_tensors(tensors, config)
    else:
        config = _config_of(checkpoint)
    has_head, has_table = (
        any(name.endswith(end) for name in tensors)
        for end in ("lm_head.weight", "embed_tokens.weight")
    )
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        if checkpoint.adapter and has_head and has_table:  # An adapter may change only one.
            each.tie_word_embeddings = False

    packed = {
        name: tensor
        for name, tensor in tensors.items()
        if not isinstance(tensor, Tensor) and tier_of(name) == "decoder" and _IN_LAYER.search(name)
    }
    plain = {name: _dense(tensor) for name, tensor in tensors.items() if name not in packed}
    stored = {tensor.dtype for tensor in plain.values() if tensor.dim() > 1}
    load_dtype = stored.pop() if len(stored) == 1 and dtype == torch.float32 else dtype
    # from_pretrained needs a tensor for each packed weight. An expanded zero takes no memory.
    zero = torch.zeros((), dtype=load_dtype)
    plain |= {name: zero.expand(tensor.shape) for name, tensor in packed.items()}
    model_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=plain, dtype=load_dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise StartupError(
            f"transformers lacks {len(missing)} tensors for this model, such as {missing[0]}, so "
            "there is nothing to compare it with."
        )
    if packed or load_dtype != dtype or device != _CPU:
        _convert_on_demand(model, packed, dtype, device)
    return model.eval().requires_grad_(False)


def is_quantized(checkpoint: Checkpoint) -> bool:
    return bool(Weights(checkpoint, "float32").formats)


def has_4_bit_layers(checkpoint: Checkpoint) -> bool:
    return any(isinstance(each, FourBitFormat) for each in Weights(checkpoint, "float32").formats)


def _config_of(checkpoint: Checkpoint) -> Any:
    settings: Json = dict(checkpoint.config)
    if settings["model_type"].startswith("glm4v") and "text_config" not in settings:
        # transformers ignores the language model's settings in GLM's flat config, so nest them.
        top_level = ("model_type", "architectures", "vision_config")
        text = {name: value for name, value in settings.items() if name not in top_level}
        shared = [name for name in text if name.endswith(("_token_id", "tie_word_embeddings"))]
        settings = {name: settings[name] for name in (*top_level, *shared)} | {"text_config": text}
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


def _read(checkpoint: Checkpoint) -> dict[str, Matrix]:
    stored: dict[str, Tensor] = {}
    for file in checkpoint.weight_files():
        if file.suffix == ".safetensors":
            stored |= load_file(file)
        else:
            stored |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    weights = Weights(checkpoint, "float32")
    for name, own in weights.stored.items():
        if isinstance(own, AdaptedTensor) or name not in stored:
            stored[name] = own.mapped()
    layers = weights.quantized_layers()
    tensors: dict[str, Matrix] = {
        name: tensor
        for name, tensor in stored.items()
        if name.rpartition(".")[0] not in layers or name.endswith(".bias")
    }
    tensors |= {f"{layer}.weight": weights.matrix(layer, *shape) for layer, shape in layers.items()}
    for name, tensor in stored.items():
        if tensor.dim() == 3 and tensor.dtype == torch.float8_e4m3fn:
            tensors[name] = dequantized_stack(weights, name)
    # transformers has no use for the layers that predict further tokens.
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}


def _dense(tensor: Matrix) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else dense(tensor, torch.float32)


def _convert_on_demand(
    model: Any, packed: Mapping[str, Matrix], dtype: torch.dtype, device: torch.device
) -> None:
    layers = model.get_decoder().layers
    stored: list[dict[str, Matrix]] = [
        {name: weight.data for name, weight in layer.named_parameters()} for layer in layers
    ]
    for name, tensor in packed.items():
        [(number, parameter)] = _IN_LAYER.findall(name)
        stored[int(number)][parameter] = tensor
    for layer, weights in zip(layers, stored, strict=True):
        _load_while_running(layer, weights, dtype, device)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.to(device)


def _load_while_running(
    layer: torch.nn.Module, weights: Mapping[str, Matrix], dtype: torch.dtype, device: torch.device
) -> None:
    def load_weights(*_: object) -> None:
        for name, weight in layer.named_parameters():
            weight.data = _dense(weights[name].to(device)).to(dtype)

    def free_weights(*_: object) -> None:
        for weight in layer.parameters():
            weight.data = weight.data.new_empty(0)

    free_weights()
    layer.register_forward_pre_hook(load_weights)
    layer.register_forward_hook(free_weights)
