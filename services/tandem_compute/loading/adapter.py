"""Merges a PEFT LoRA adapter into a checkpoint's tensors, each one as it is read."""

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tandem_compute.loading.tensor_files import StoredTensor, stored_tensors, tensors_in
from tandem_core.errors import StartupError
from tandem_core.model import weight_files
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BESIDE_ADAPTER,
    read_json,
)

# The settings that make an adapter something other than a sum of weights, and their usual names.
_UNSUPPORTED = {
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on stacked experts",
    "trainable_token_indices": "trainable tokens",
}
# PEFT turns on each variant of LoRA with a setting named use_* or *_config. These can be merged.
_VARIANTS = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
# Others, such as PiSSA, change the base model's weights too, and the adapter lacks that change.
_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT's wrappers are in the tensors' names. Some trainers leave the adapter's name there too.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|default)(?=\.|$)")
_LORA_NAME = re.compile(r"(?P<module>.+)\.(?P<part>lora_\w+(\.bias)?)(\.weight)?")
# transformers has renamed modules, so an adapter and its base may have different prefixes.
_PREFIXES = {
    r"(language_model\.)?(lm_head|output)\.": "head.",
    r"(language_model\.)?model\.tok_embeddings\.": "text.embed_tokens.",
    r"(model\.)?(?=(visual|vision_model|vision_tower|connector|multi_modal_projector)\.)": "",
    r"(model\.language_model|language_model(\.model)?|model\.text_model|model)\.": "text.",
}
_HEAD, _EMBEDDINGS = "head.weight", "text.embed_tokens.weight"
_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_USE_PEFT = "Merge it with PEFT's merge_and_unload(), and serve the saved folder."
_MERGED_VALUES = 1 << 20  # At a time, so that the float64 copies stay small.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Update:
    """Adds scale * up @ down to a weight, or scale * up to a bias."""

    scale: float
    up: StoredTensor
    down: StoredTensor | None = None
    is_transposed: bool = False  # As for token embeddings.
    magnitudes: StoredTensor | None = None  # With DoRA, the length that each row then gets.

    def added_to(self, base: Tensor) -> Tensor:
        """Computes in float64, so that rounded results do not depend on the machine's BLAS."""
        up = self.up.mapped().double()
        if self.down is None:
            return (base + self.scale * up).float()
        up, down = up.flatten(1), self.down.mapped().double().flatten(1)
        if self.is_transposed:
            up, down = down.T, up.T
        magnitudes = self.magnitudes.mapped().reshape(-1, 1) if self.magnitudes else None
        merged = torch.empty(len(up), down.shape[1], dtype=torch.float32)
        step = max(1, _MERGED_VALUES // down.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(up), step)):
            part = torch.addmm(base[rows].flatten(1).double(), up[rows], down, alpha=self.scale)
            if magnitudes is not None:
                part *= magnitudes[rows] / part.norm(dim=1, keepdim=True)
            merged[rows] = part
        return merged.view(base.shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class AdaptedTensor(StoredTensor):
    """A tensor that the adapter replaces or updates. The inherited fields are before the update."""

    adapter_digest: bytes
    update: _Update | None

    def mapped(self) -> Tensor:
        stored = StoredTensor.mapped(self)
        return self.update.added_to(stored) if self.update else stored

    def middle(self, max_bytes: int) -> bytes:
        scale = f"{self.update.scale:.12g}" if self.update else ""
        return StoredTensor.middle(self, max_bytes) + self.adapter_digest + scale.encode()

    def is_as_stored(self) -> bool:
        return self.update is None


def adapted_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, with its adapter if it has one."""
    stored = stored_tensors(checkpoint)
    if not (folder := checkpoint.adapter):
        return stored
    if not (files := weight_files.adapter_files(folder)):
        missing = f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}"
        if folder != checkpoint.folder:
            raise StartupError(f"{missing}.")
        log.warning("%s. Tandem assumes that the model's weights are already merged", missing)
        return stored
    # compressed-tensors does not say whether AWQ made its weights.
    may_be_awq = any(scheme.layout in ("awq", "pack-quantized") for scheme in checkpoint.schemes())
    adapted = _Merger(stored, read_json(folder / ADAPTER_CONFIG), may_be_awq).merge(files)
    count = sum(isinstance(tensor, AdaptedTensor) for tensor in adapted.values())
    hint = ". To serve them without it, give --adapter none" if folder == checkpoint.folder else ""
    log.info("The adapter in %s changes %d of the model's tensors%s", folder, count, hint)
    return adapted


class _Merger:
    def __init__(self, stored: Mapping[str, StoredTensor], config: Json, may_be_awq: bool) -> None:
        _check_kind(config)
        self._config = config
        self._tensors = dict(stored)
        self._names = {_without_prefix(name): name for name in stored}
        self._packed = {
            layer
            for layer, _, leaf in (key.rpartition(".") for key in self._names)
            if leaf in ("qweight", "weight_packed")
        }
        # AWQ moves scales between a block's tensors, also into the ones that it leaves as floats.
        self._rescaled = {_block_of(layer) for layer in self._packed if may_be_awq} - {""}

    def merge(self, files: Sequence[Path]) -> dict[str, StoredTensor]:
        """Raises unless each of the adapter's tensors has a place in the model."""
        own: dict[str, StoredTensor] = {}
        digest = b""
        for file in files:
            found = tensors_in(file)
            if file.name in BESIDE_ADAPTER:
                own |= self._tied_head_in(found)
            own |= {_WRAPPERS.sub("", name): tensor for name, tensor in found.items()}
            # Fine-tuning may change only a few rows of a tensor, so a sample would not be enough.
            with file.open("rb") as opened:
                digest += hashlib.file_digest(opened, "sha256").digest()
        if not own:
            raise StartupError(f"The adapter {files[-1]} has no tensors.")
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        updates: dict[str, _Update | None] = {}
        for name, tensor in own.items():
            if ".original_module." in name:  # PEFT runs the trained copy in its place.
                continue
            if match := _LORA_NAME.fullmatch(name):
                modules[match["module"]][match["part"]] = tensor
                continue
            target = self._target(name)
            _check_shape(name, tensor, self._tensors[target].shape)
            self._tensors[target], updates[target] = tensor, None
        for module, parts in modules.items():
            updates |= self._updates_of(module, parts)
        for name, update in updates.items():
            tensor = self._tensors[name]
            kept: dict[str, Any] = {f.name: getattr(tensor, f.name) for f in fields(StoredTensor)}
            self._tensors[name] = AdaptedTensor(**kept, adapter_digest=digest, update=update)
        return self._tensors

    def _tied_head_in(self, trained: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Embeddings that were trained in place, without PEFT, are a tied head's weights too."""
        pair = [self._tensors[self._names[k]] for k in (_HEAD, _EMBEDDINGS) if k in self._names]
        ends = "embed_tokens.weight", "embed_tokens.base_layer.weight"
        table = next((tensor for name, tensor in trained.items() if name.endswith(ends)), None)
        if table and (len(pair) < 2 or pair[0].equals(pair[1])):
            return {"lm_head.weight": table}
        return {}

    def _updates_of(self, module: str, parts: dict[str, StoredTensor]) -> dict[str, _Update]:
        target = self._target(f"{module}.weight")
        shape, is_table = self._tensors[target].shape, "lora_embedding_A" in parts

        def take(part: str, *wanted: int) -> StoredTensor:
            if part not in parts:
                raise StartupError(f"The adapter's {module}.{part} is missing.")
            _check_shape(f"{module}.{part}", parts[part], wanted)
            return parts.pop(part)

        if len(shape) < 2:
            raise _no_place(f"LoRA for {module}")
        rank, alpha = (
            self._setting(module, "rank", "r"),
            self._setting(module, "alpha", "lora_alpha"),
        )
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        ones = (1,) * (len(shape) - 2)  # A convolution's factors are convolutions too.
        magnitudes = None
        if is_table:
            if self._config.get("use_dora"):
                raise _cannot_merge("DoRA on token embeddings")
            up = take("lora_embedding_B", shape[1], rank)
            down = take("lora_embedding_A", rank, shape[0])
        else:
            up, down = take("lora_B", shape[0], rank, *ones), take("lora_A", rank, *shape[1:])
            if self._config.get("use_dora"):
                lengths = (1, shape[0], *ones) if ones else shape[:1]
                magnitudes = take("lora_magnitude_vector", *lengths)
        updates = {target: _Update(scale, up, down, is_table, magnitudes)}
        if "lora_B.bias" in parts:
            updates[self._target(f"{module}.bias")] = _Update(scale, take("lora_B.bias", shape[0]))
        if parts:
            raise _no_place(f"{module}.{min(parts)}")
        return updates

    def _setting(self, module: str, kind: str, default: str) -> Any:
        """As in PEFT, the first pattern that matches the end of the module's name counts."""
        patterns = self._config.get(f"{kind}_pattern") or {}
        try:
            own = (v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            value = next(own, self._config.get(default, 8))
        except (re.error, AttributeError) as error:
            raise StartupError(f"The adapter's {kind}_pattern is not valid: {error}") from error
        if not isinstance(value, int | float) or (kind == "rank" and value < 1):
            raise StartupError(f"The adapter's {kind} for {module} is {value!r}.")
        return value

    def _target(self, name: str) -> str:
        """The checkpoint's name for one of the adapter's tensors."""
        key = _without_prefix(name)
        if key in (_HEAD, _EMBEDDINGS):
            self._untie()
        target = self._names.get(key)
        if not target and key.rpartition(".")[0] not in self._packed:
            raise _no_place(name)
        if not target or self._tensors[target].dtype not in _UNQUANTIZED:
            reason = "is quantised in this model"
        elif _block_of(key) in self._rescaled:
            reason = "may have been rescaled when its block was quantised"
        else:
            return target
        raise StartupError(
            f"The adapter changes {name}, which {reason}, so a merge would not be exact. Give the "
            "unquantised model as MODEL, and the adapter with --adapter."
        )

    def _untie(self) -> None:
        """In PEFT, a change to the embeddings does not reach a tied head, nor the reverse."""
        head, embeddings = self._names.get(_HEAD), self._names.get(_EMBEDDINGS)
        has_head = any(key.startswith("head.") for key in self._names)
        if embeddings and not has_head:
            nested = embeddings.startswith("language_model.")
            self._names[_HEAD] = "language_model.lm_head.weight" if nested else "lm_head.weight"
            self._tensors[self._names[_HEAD]] = self._tensors[embeddings]
        elif head and not embeddings:
            norm = self._names.get("text.norm.weight", "")
            self._names[_EMBEDDINGS] = norm.removesuffix("norm.weight") + "embed_tokens.weight"
            self._tensors[self._names[_EMBEDDINGS]] = self._tensors[head]


def _check_kind(config: Json) -> None:
    if (kind := str(config.get("peft_type")).upper()) != "LORA":
        raise StartupError(
            f"The adapter's peft_type is {kind}, and only LORA is supported. {_USE_PEFT}"
        )
    if (start := str(config.get("init_lora_weights", True)).lower()) not in _INITIALIZATIONS:
        raise _cannot_merge(f"init_lora_weights {start}, which may change the base model too")
    for setting in filter(config.get, config):
        if setting in _UNSUPPORTED:
            raise _cannot_merge(f"{_UNSUPPORTED[setting]} ({setting})")
        if re.fullmatch("use_.*|.*_config", setting) and setting not in _VARIANTS:
            raise _cannot_merge(setting)


def _without_prefix(name: str) -> str:
    for pattern, replacement in _PREFIXES.items():
        if match := re.match(pattern, name):
            return replacement + name[match.end() :]
    return name


def _block_of(name: str) -> str:
    """Such as "text.layers.0.". Empty for a tensor that is in no numbered block."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""


def _check_shape(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise StartupError(
            f"The adapter's {name} is {list(tensor.shape)}, but the model and the adapter's config "
            f"imply {list(shape)}. It may be for another model. If the fine-tune added tokens: "
            f"{_USE_PEFT}"
        )
    if tensor.dtype not in _UNQUANTIZED:
        raise StartupError(f"The adapter's {name} holds {tensor.dtype}, which is not supported.")


def _no_place(name: str) -> StartupError:
    return StartupError(
        f"The adapter's {name} has no place in this model. If the model is its base: {_USE_PEFT}"
    )


def _cannot_merge(what: str) -> StartupError:
    return StartupError(f"The adapter uses {what}. Tandem cannot merge that. {_USE_PEFT}")
