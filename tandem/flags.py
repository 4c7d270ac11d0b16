"""Every flag, declared once and grouped by who reads it."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from tandem_core.api.media_options import DEFAULT_FRAME_LIMIT, DEFAULT_PIXEL_LIMIT
from tandem_core.contract import MOST_HELD_TOKENS
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import DEFAULT_MODEL

Command = TypeVar("Command", bound=Callable[..., None])


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    type: Any
    default: Any
    help: str
    short_name: str | None = None
    is_guard: bool = False  # Then an empty variable is an error, where click takes it as unset.

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"TANDEM_{self.key.upper()}"

    def refuse_empty(self, value: object) -> object:
        if self.is_guard and (os.environ.get(self.variable) if value is None else value) == "":
            raise StartupError(
                f"--{self.name} ({self.variable}) is empty. Fill it in, or remove it to do without."
            )
        return value

    def checked(self, value: object) -> object:
        """A value given from Python, read as it would be from a command line."""
        try:
            return click.types.convert_type(self.type).convert(_spelled(value), None, None)
        except click.BadParameter as error:
            raise StartupError(f"{self.key}={value!r}: {error.message}") from None


def taking(*groups: Iterable[Flag]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for flag in reversed({flag.name: flag for group in groups for flag in group}.values()):
            command = click.option(
                flag.key,
                *(f"--{name}" for name in (flag.name, flag.short_name) if name),
                type=flag.type,
                is_flag=flag.type is bool,
                default=flag.default,
                show_default=True,
                envvar=[f"TANDEM_{name.upper()}" for name in (flag.key, flag.short_name) if name],
                callback=lambda _, __, value, flag=flag: flag.refuse_empty(value),
                help=flag.help,
            )(command)
        return command

    return decorate


def as_arguments(flags: Iterable[Flag], values: Mapping[str, object]) -> list[str]:
    """For passing flags on to a tier's own command."""
    return [
        f"--{flag.name}" if value is True else f"--{flag.name}={_spelled(value)}"
        for flag in flags
        if (value := values.get(flag.key)) is not None and value is not False
    ]


def device_for(device: str, kernels: str) -> str:
    """To name a CPU's kernels is to ask for the CPU, unless --device says otherwise."""
    return "cpu" if device == "auto" and kernels not in ("auto", "triton") else device


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


class _JsonObject(click.ParamType[Any]):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = json.loads(value)
        except ValueError as error:
            self.fail(f"not JSON: {error}", param, ctx)
        return parsed if isinstance(parsed, dict) else self.fail("not a JSON object", param, ctx)


class _Colour(click.ParamType[Any]):
    name = "r,g,b"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        channels = value.split(",")
        if len(channels) != 3 or not all(c.strip().isdecimal() and int(c) < 256 for c in channels):
            self.fail("not three numbers from 0 to 255, such as 0,0,0", param, ctx)
        return tuple(map(int, channels))


class _Devices(click.ParamType[Any]):
    name = "devices"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("auto", "cpu", "cuda"):
            return value
        numbers = [name.strip().removeprefix("cuda:") for name in value.split(",")]
        if not all(re.fullmatch("[0-9]|[1-9][0-9]", number) for number in numbers):
            self.fail("not auto, cpu, cuda, or GPUs such as cuda:0,cuda:1", param, ctx)
        if len(set(numbers)) < len(numbers):
            self.fail("it names a GPU twice", param, ctx)
        return ",".join(f"cuda:{number}" for number in numbers)


class _Amount(click.ParamType[Any]):
    name = "number"

    def __init__(self, most: float = sys.float_info.max) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        amount = click.FLOAT.convert(value, param, ctx)
        if amount > self._most:
            self.fail(f"over {self._most:g}", param, ctx)
        return amount if amount > 0 else self.fail("not above 0", param, ctx)


class _Whole(click.ParamType[Any]):
    """Unlike click's own range, this keeps its bounds out of --help."""

    name = "integer"

    def __init__(self, least: int, most: int = 2**31 - 1) -> None:
        self._range = click.IntRange(least, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._range.convert(value, param, ctx)


COUNT, AMOUNT, PORT = _Whole(1), _Amount(), _Whole(1, 65535)
SECONDS = _Amount(most=1e7)  # Timers overflow not far beyond.
SEED = _Whole(-(2**63), 2**63 - 1)

model_argument = click.argument("model", default=DEFAULT_MODEL, envvar="TANDEM_MODEL")
MODEL = Flag("model", str, DEFAULT_MODEL, "A hub name or a folder.")
HOST = Flag("host", str, "127.0.0.1", "The address to listen on.")
_POOL = "HOST:PORT, or several with commas. A name stands for all its addresses."
ENCODER_ADDRESS = Flag("encoder", str, "127.0.0.1:50052", f"The encoders' {_POOL}")
DECODER_ADDRESS = Flag("decoder", str, "127.0.0.1:50053", f"The decoders' {_POOL}")
LOG_LEVEL = Flag(
    "log-level", click.Choice(["debug", "info", "warning", "error"]), "info", "What to log."
)
MAX_MEDIA_TOKENS = Flag(
    "max-media-tokens", COUNT, None, "Lower the resolution until a request's media fits in this."
)
CHAT_TEMPLATE_KWARGS = Flag(
    "chat-template-kwargs", _JsonObject(), None, "Template variables, such as enable_thinking."
)
SPOOL_DIR = Flag(
    "spool-dir",
    click.Path(exists=True, file_okay=False, writable=True),
    None,
    "Where uploaded media goes. By default, the temporary folder.",
)
REPLICA_TIMEOUT = Flag(
    "replica-timeout", SECONDS, 15, "Seconds of silence after which another tier counts as dead."
)
GPU_SHARE = Flag("gpu-memory-utilization", _Amount(most=1), 0.9, "The share of each GPU to use.")
QUANTIZATION = Flag(
    "quantization", click.Choice(["int8"]), None, "Round the weights as they load. For CPUs."
)
API_KEY = Flag(
    "api-key",
    str,
    None,
    "Keys that callers need one of, with commas. Set TANDEM_API_KEY instead.",
    is_guard=True,
)
FRONT_GUARDS = (
    API_KEY,
    Flag(
        "ssl-certfile",
        str,
        None,
        "A certificate chain (PEM), for TLS on HTTP and gRPC.",
        is_guard=True,
    ),
    Flag("ssl-keyfile", str, None, "Its private key, unless that is in the same file."),
)
TIER_TLS = (
    Flag(
        "tier-tls-dir",
        str,
        None,
        "ca.crt, tls.crt and tls.key, for mutual TLS between tiers.",
        is_guard=True,
    ),
    Flag("tier-tls-name", str, "tandem", "The name that the tiers' certificates must have."),
)
MEDIA_URLS = (
    Flag("allowed-media-domains", str, None, "HOST[:PORT] or *.SUFFIX to fetch from, with commas."),
    Flag("allowed-local-media-path", str, None, "The folder under which file: URLs are read."),
    Flag("max-url-mb", AMOUNT, 1024, "The most that is read from one request's URLs."),
    Flag("url-timeout", SECONDS, 60, "Seconds to read all of one request's URLs."),
)

PROCESS = (
    LOG_LEVEL,
    Flag("watchdog-timeout", SECONDS, 60, "Seconds with work and no progress before a tier exits."),
    Flag("drain-timeout", SECONDS, 25, "Seconds that open requests get to end after SIGTERM."),
)
_CPU_BUILDS = ("avx512_vnni", "avx512_bf16", "avx512", "avx2", "portable")
COMPUTE = (
    Flag("device", _Devices(), "auto", "cpu, cuda, or GPUs such as cuda:0,cuda:1. Auto: any GPU."),
    Flag(
        "dtype",
        click.Choice(["auto", "bfloat16", "float16", "float32"]),
        "auto",
        "Auto is bfloat16, or float16 on GPUs without that.",
    ),
    QUANTIZATION,
    Flag(
        "kernels",
        click.Choice(["auto", *_CPU_BUILDS, "torch", "triton"]),
        "auto",
        "Auto takes the fastest that the device runs.",
    ),
    Flag("threads", COUNT, None, "Threads in each tier that computes. By default, one a core."),
    Flag("deterministic", bool, False, "On GPUs too, give results that the batch cannot change."),
)
GATEWAY = (
    HOST,
    Flag("port", PORT, 8000, "The HTTP port."),
    Flag("grpc-port", PORT, 50051, "The gRPC port."),
    Flag("served-model-name", str, None, "The model's name in the API. By default, MODEL."),
    Flag("max-body-mb", AMOUNT, 256, "The largest HTTP request, but for uploads to /v1/files."),
    Flag("max-inflight-mb", AMOUNT, 1024, "Bytes of open requests, past which others get 429."),
    Flag(
        "replica-wait", SECONDS, 30, "Seconds that requests wait for a tier with no replica left."
    ),
    REPLICA_TIMEOUT,
    Flag("files-gb", AMOUNT, 8, "Disk for uploads to /v1/files, and for downloads."),
    Flag("files-ttl", AMOUNT, 3600, "Seconds that such a file is kept after its last use."),
    SPOOL_DIR,
    Flag("media-io-kwargs", _JsonObject(), None, "The default for that request field."),
    Flag("mm-processor-kwargs", _JsonObject(), None, "The default for that request field."),
    MAX_MEDIA_TOKENS,
    *FRONT_GUARDS,
    *TIER_TLS,
    *MEDIA_URLS,
)
MEDIA_LIMITS = (
    Flag("max-media-pixels", COUNT, DEFAULT_PIXEL_LIMIT, "The most pixels in an image or a frame."),
    Flag("max-media-frames", COUNT, DEFAULT_FRAME_LIMIT, "The most frames taken from one video."),
    Flag("media-timeout", AMOUNT, 120, "Seconds to survey an item, or to decode 8 frames."),
)
ENCODER = (
    *COMPUTE,
    Flag("embedding-cache-gb", AMOUNT, 0.25, "Memory for embeddings that may be asked for again."),
    Flag("spool-gb", AMOUNT, 16, "Disk for uploaded media."),
    SPOOL_DIR,
    Flag("max-queued-tiles", COUNT, 1024, "Tiles and frames waiting, past which others get 429."),
    REPLICA_TIMEOUT,
    Flag("media-workers", COUNT, 2, "Processes that decode media."),
    Flag("max-media-items", COUNT, 256, "The most images and videos in one request."),
    Flag("max-media-gb", AMOUNT, 8, "The largest file."),
    *MEDIA_LIMITS,
    *TIER_TLS,
)
FITTING = (
    Flag(
        "max-model-len", COUNT, None, "Tokens in a prompt and its answer. By default, the model's."
    ),
    Flag(
        "kv-cache-gb",
        AMOUNT,
        None,
        "Memory for the KV cache. By default, what a GPU has left; on a CPU 2, or one context.",
    ),
    Flag("kv-cache-dtype", click.Choice(["auto", "int8"]), "auto", "Auto is --dtype."),
    Flag("tensor-parallel-size", _Whole(1, 64), None, "Split each decoder this many ways.", "tp"),
    GPU_SHARE,
)
DECODER = (
    *COMPUTE,
    *FITTING,
    Flag(
        "max-num-batched-tokens",
        COUNT,
        None,
        "Tokens in one step. By default 2048 on a GPU; on a CPU 256, or 64 beside open answers.",
    ),
    Flag("max-num-seqs", COUNT, 64, "Requests in one step."),
    Flag(
        "stream-interval",
        _Whole(1, MOST_HELD_TOKENS),
        MOST_HELD_TOKENS,
        "Quick steps whose tokens may be sent together.",
    ),
    Flag("max-queued-requests", COUNT, 256, "Requests waiting, past which others get 429."),
    Flag("max-queued-tokens", COUNT, 131072, "The same for the prompt tokens of those requests."),
    REPLICA_TIMEOUT,
    Flag("embedding-budget-gb", AMOUNT, 1, "Memory for the embeddings of open requests."),
    *TIER_TLS,
)
_REPLICAS = (
    Flag("encoders", COUNT, 1, "How many encoders to run."),
    Flag("decoders", COUNT, 1, "How many decoders to run."),
    Flag(
        "encoder-devices", _Devices(), None, "The devices for all encoders, in place of --device."
    ),
    Flag(
        "decoder-devices", _Devices(), None, "The devices for all decoders, in place of --device."
    ),
)
SERVING = (*GATEWAY, *_REPLICAS, *DECODER, *ENCODER, *PROCESS)
MEDIA_OPTIONS = (
    Flag("detail", click.Choice(["auto", "low", "high"]), "auto", "Low is one tile an image."),
    Flag("min-dynamic-patch", COUNT, None, "The fewest tiles in an image."),
    Flag("max-dynamic-patch", COUNT, None, "The most tiles in an image."),
    Flag("min-pixels", COUNT, None, "The least area of an image or a frame, after resizing."),
    Flag("max-pixels", COUNT, None, "The most area of an image or a frame, after resizing."),
    Flag("background", _Colour(), None, "What shows through transparency. By default, white."),
    Flag("num-frames", _Whole(-1), None, "Frames from each video. -1 is all."),
    Flag("fps", float, None, "Frames a second. By default 2, with 4 to 32 in all."),
    Flag("max-frames", COUNT, None, "The most frames from each video."),
    Flag("start-s", float, None, "Sample each video from this second."),
    Flag("end-s", float, None, "Sample each video up to this second."),
    Flag("sampling", click.Choice(["uniform", "keyframes", "motion"]), None, "How to pick frames."),
    MAX_MEDIA_TOKENS,
)
