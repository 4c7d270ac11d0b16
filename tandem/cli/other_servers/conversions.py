"""Converts the values of other servers' flags. A ValueError says why Tandem cannot honour one."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tandem_core.contract import GB
from tandem_core.model.quantization import METHODS
from tandem_core.runtime.flags import COUNT, Integer, JsonObject

_BYTES = Integer(1, 2**63)
_KV_CACHE = "Tandem's KV cache has the model's --dtype, or 8 bits with --kv-cache-dtype int8"


@dataclass(frozen=True, slots=True)
class Meaning:
    flags: Mapping[str, object] = field(default_factory=dict)  # Tandem's own. True is a switch.
    note: str = ""  # For the log, if Tandem does not do exactly what the other server does.
    defaults: Mapping[str, object] = field(default_factory=dict)  # The user's own flags win.
    variables: Mapping[str, str] = field(default_factory=dict)
    needs_quantized: bool = False


# It gets a switch's bool, a flag's value, or the list of a flag that takes several.
Conversion: TypeAlias = Callable[[Any], Meaning]


def with_commas(flag: str) -> Conversion:
    return lambda values: Meaning({flag: ",".join(values)})


def to_variable(name: str) -> Conversion:
    return lambda value: Meaning(variables={name: value})


def served_model_name(names: list[str]) -> Meaning:
    first, *others = names
    if any("," in name for name in others):
        raise ValueError("Only the first name may have a comma")
    aliases = {"--served-model-aliases": ",".join(others)} if others else {}
    return Meaning({"--served-model-name": first, **aliases})


def lora_modules(modules: list[str]) -> Meaning:
    """Takes NAME=PATH, vLLM's JSON, or LMDeploy's PATH alone."""
    if len(modules) != 1:
        raise ValueError("Tandem merges one adapter into the weights. Start a server for each")
    name, has_name, path = modules[0].partition("=")
    if modules[0].lstrip().startswith("{"):
        module = json.loads(modules[0])
        name, path = module.get("name"), module.get("path")
    elif not has_name:
        name, path = "default", name
    if not (name and path):
        raise ValueError("It needs a name and a path, as in NAME=PATH")
    note = f"Tandem merges the adapter, and serves it as {name}. It does not serve the base model"
    return Meaning({"--adapter": path, "--served-model-name": name}, note)


def dtype(name: str) -> Meaning:
    return Meaning({"--dtype": {"half": "float16", "float": "float32"}.get(name, name)})


def log_level(name: str) -> Meaning:
    nearest = {"notset": "debug", "trace": "debug", "warn": "warning"}
    nearest |= {"critical": "error", "fatal": "error"}
    return Meaning({"--log-level": nearest.get(name.lower(), name.lower())})


def max_model_len(length: str) -> Meaning:
    if length.lower() not in ("auto", "-1"):
        return Meaning({"--max-model-len": length})
    return Meaning(note="Tandem takes the longest context that fits by default")


def quantization(method: str) -> Meaning:
    if method == "int8":
        return Meaning({"--quantization": method})
    if method.lower() not in (*METHODS, "none"):
        raise ValueError(
            "Tandem serves checkpoints in AWQ, GPTQ, compressed-tensors and FP8, and unquantized "
            "ones. On a CPU, --quantization int8 quantizes the weights as they load"
        )
    note = "Tandem reads the quantization from the checkpoint"
    return Meaning(note=note, needs_quantized=method.lower() in METHODS)


def model_format(name: str) -> Meaning:
    return quantization({"hf": "none", "int8": "unknown"}.get(name, name))


def kv_cache_dtype(name: str) -> Meaning:
    if name not in ("auto", "int8"):
        raise ValueError(_KV_CACHE)
    return Meaning({"--kv-cache-dtype": name})


def quant_policy(policy: str) -> Meaning:
    return kv_cache_dtype({"0": "auto", "none": "auto", "8": "int8"}.get(policy.lower(), policy))


def kv_cache_memory_bytes(size: str) -> Meaning:
    return Meaning({"--kv-cache-gb": _BYTES.convert(size, None, None) / GB})


def cache_max_entry_count(fraction: str) -> Meaning:
    return Meaning({"--kv-cache-fraction": fraction})


def data_parallel_size(size: str) -> Meaning:
    count = COUNT.convert(size, None, None)
    return Meaning(
        {"--decoders": count},
        f"Tandem runs {count} decoder(s), each with its own --tensor-parallel-size ranks, and as "
        "many encoders unless --encoders is given",
        defaults={"--encoders": count},
    )


def enforce_eager(is_on: bool) -> Meaning:
    return Meaning({"--disable-cuda-graphs": is_on})


def language_model_only(is_on: bool) -> Meaning:
    if not is_on:
        return Meaning()
    note = "Tandem refuses images and videos, but still loads the vision tower"
    return Meaning({"--max-images": 0, "--max-videos": 0}, note)


def limit_mm_per_prompt(text: str) -> Meaning:
    if not text.lstrip().startswith("{") and "=" in text:  # The older form is image=4,video=1.
        text = json.dumps(dict(pair.strip().partition("=")[::2] for pair in text.split(",")))
    flags, has_hints = {}, False
    for kind, limit in JsonObject().convert(text, None, None).items():
        if kind not in ("image", "video", "audio"):
            raise ValueError(f"It takes image, video and audio, and not {kind!r}")
        if isinstance(limit, dict):
            has_hints |= bool(limit.keys() - {"count"})
            limit = limit.get("count")
        if kind != "audio" and limit is not None:
            flags[f"--max-{kind}s"] = Integer(0).convert(str(limit), None, None)
    note = "Tandem takes no audio, and --max-media-items also limits a request"
    if has_hints:
        note += ". It uses only the counts. As in vLLM, the sizes do not limit a request"
    return Meaning(flags, note)


def max_num_queued_reqs(count: str) -> Meaning:
    note = "Tandem counts only the requests that wait, and refuses more with 429"
    return Meaning({"--max-queued-requests": count}, note)


def shutdown_timeout(seconds: str) -> Meaning:
    return Meaning({"--drain-timeout": 0.001 if seconds == "0" else seconds})


def ssl(is_on: bool) -> Meaning:
    if not is_on:
        return Meaning()
    certificate, key = os.environ.get("SSL_CERTFILE"), os.environ.get("SSL_KEYFILE")
    if not (certificate and key):
        raise ValueError("Set SSL_CERTFILE and SSL_KEYFILE, or give --ssl-certfile in its place")
    return Meaning({"--ssl-certfile": certificate, "--ssl-keyfile": key})


def otlp_traces_endpoint(url: str) -> Meaning:
    """vLLM's default protocol is gRPC, and its examples write grpc://HOST:PORT."""
    url = url.removeprefix("grpc://")
    protocol = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    return Meaning(
        variables={
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url if "://" in url else f"http://{url}",
            protocol: os.environ.get(protocol) or "grpc",
        }
    )
