"""Reads a model's `quantization_config`, and refuses by name what Tandem cannot serve."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from tandem_core.errors import StartupError

Json = dict[str, Any]
WHOLE = 0  # As a size of a Scheme: all of the layer's inputs, or all of its outputs.
_GROUP_MULTIPLE = 32
_SUPPORTED = "4-bit AWQ, GPTQ or compressed-tensors (W4A16), FP8, or one that is not quantised"


@dataclass(frozen=True, slots=True)
class Scheme:
    """One way in which the model's layers may be stored. Each layer's tensors show which it has."""

    layout: Literal["awq", "gptq", "pack-quantized", "fp8"]
    inputs: int  # One scale covers this many inputs, of this many outputs.
    outputs: int = 1
    has_zeros: bool = True
    # GPTQ's first version stores zero - 1. Its tools subtract from each nibble or from each word.
    zero_offset: Literal["none", "nibble", "word"] = "none"


def quantization_config(config: Json, text_config: Json) -> Json:
    """It is empty if the model has none. Older compressed-tensors use another key."""
    keys = "quantization_config", "compression_config"
    return next((each[key] for each in (config, text_config) for key in keys if each.get(key)), {})


def schemes_of(config: Json, text_config: Json, modelopt_config: Json) -> list[Scheme]:
    """A model without settings gets AWQ's defaults, which apply only to layers that are packed."""
    given = quantization_config(config, text_config) or modelopt_config
    try:
        is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")
        method = (
            "bitsandbytes" if is_bitsandbytes else str(given.get("quant_method", "awq")).lower()
        )
        if algorithm := given.get("quant_algo") or given.get("quantization", {}).get("quant_algo"):
            _refuse(f"ModelOpt's {algorithm}")
        if "quant_method" not in given and "quantization" in config:
            _refuse("MLX")
        if method not in METHODS:
            _refuse(f"quant_method {method}")
        return list(dict.fromkeys(METHODS[method](given)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"Cannot read the model's quantization_config: {error!r}.") from error


def _awq(given: Json) -> Iterator[Scheme]:
    _require(given, bits=[4], version=["gemm"], format=["gemm"], zero_point=[True])
    _require(given, group_size=[128, 64, 32])
    yield Scheme("awq", int(given.get("group_size", 128)))


def _gptq(given: Json) -> Iterator[Scheme]:
    # `dynamic` overrides settings for some layers. A pattern with "-:" leaves them unquantised.
    patterns = given.get("dynamic") or {}
    overrides = [each for pattern, each in patterns.items() if not pattern.startswith("-:")]
    is_by_gptqmodel = "gptqmodel" in str((given.get("meta") or {}).get("quantizer"))
    for settings in (given, *(given | override for override in overrides)):
        versions = ["gptq", "gptq_v2"]
        _require(settings, bits=[4], checkpoint_format=versions, format=versions)
        _require(settings, is_marlin_format=[False], pack_dtype=["int32"])
        if rotation := settings.get("rotation"):
            _refuse(f"a {rotation} rotation")
        if settings.get("adapter"):
            _refuse("an EoRA adapter")
        group = _group(settings.get("group_size", 128))
        if settings.get("desc_act") and group != WHOLE and not settings.get("static_groups"):
            _refuse("GPTQ's act-order (desc_act)")
        if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2":
            yield Scheme("gptq", group)
        else:
            yield Scheme("gptq", group, zero_offset="word" if is_by_gptqmodel else "nibble")


def _fp8(given: Json) -> Iterator[Scheme]:
    _require(given, fmt=["e4m3"], format=["float8_e4m3fn", "e4m3"])
    _require(given, weight_scale_semantics=["direct"])
    for outputs, inputs in filter(None, [given.get("weight_block_size")]):
        yield Scheme("fp8", _group(inputs), int(outputs))
    for outputs in (WHOLE, 1):
        yield Scheme("fp8", WHOLE, outputs)


def _compressed_tensors(given: Json) -> Iterator[Scheme]:
    if given.get("transform_config"):
        _refuse("rotations (transform_config)")
    if (sparsity := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"the sparse format {sparsity}")
    for group in (given.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            layout = group.get("format") or given.get("format")
            yield _compressed_group(weights, layout)


def _compressed_group(weights: Json, layout: object) -> Scheme:
    kind, strategy = f"{weights['type']}{weights['num_bits']}", weights["strategy"]
    if kind == "float4":
        _refuse("MXFP4" if weights.get("group_size") == 32 else "NVFP4")
    if kind == "float8" and strategy == "group":
        _refuse("MXFP8")
    if kind not in ("int4", "float8"):
        _refuse(f"{kind} weights")
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse("act-order by group (actorder)")
    settings = weights | {"format": layout}
    if kind == "int4":
        _require(settings, format=["pack-quantized", "mixed-precision"])
        _require(settings, strategy=["group", "channel"])
        group = _group(weights["group_size"]) if strategy == "group" else WHOLE
        has_zeros = not weights.get("symmetric", True)
        return Scheme("pack-quantized", group, 1, has_zeros)
    _require(settings, format=["float-quantized", "naive-quantized", "mixed-precision"])
    _require(settings, strategy=["tensor", "channel", "block"], symmetric=[True])
    outputs, inputs = int(strategy == "channel"), WHOLE
    if strategy == "block":
        outputs, inputs = map(int, weights["block_structure"])
    return Scheme("fp8", _group(inputs), outputs)


def _group(size: int) -> int:
    if size > 0 and size % _GROUP_MULTIPLE:
        _refuse(f"groups of {size}, and only multiples of {_GROUP_MULTIPLE} are supported", "")
    return max(size, WHOLE)


def _require(settings: Json, **supported: Sequence[object]) -> None:
    for name, values in supported.items():
        value, choices = settings.get(name), [str(each).lower() for each in values]
        if value is not None and str(value).lower() not in choices:
            _refuse(f"{name} {value}, and only {' or '.join(map(str, values))} is supported", "")


def _refuse(what: str, verdict: str = ", which is not supported") -> NoReturn:
    raise StartupError(
        f"The model is quantised with {what}{verdict}. Take a checkpoint in {_SUPPORTED}."
    )


METHODS: dict[str, Callable[[Json], Iterator[Scheme]]] = {
    "awq": _awq,
    "awq_marlin": _awq,
    "gptq": _gptq,
    "gptq_marlin": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
}
