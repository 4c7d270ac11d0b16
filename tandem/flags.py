"""The flags that several commands take, and the decorator that gives them to a command.

Most are derived. A tier's flags come from its settings.py, and the media flags from the table in
tandem_core.api.media_options.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click

from tandem_core.api import media_options
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tandem_core.runtime.flags import (
    COUNT,
    PORT,
    SECONDS,
    Devices,
    Flag,
    Integer,
    JsonObject,
    Repeated,
    flags_of,
    format_value,
)
from tandem_core.runtime.settings import CheckpointSettings, ComputeSettings
from tandem_decoder import settings as decoder
from tandem_encoder import settings as encoder
from tandem_gateway import settings as gateway

Command = TypeVar("Command", bound=Callable[..., None])


def taking(*groups: Iterable[Flag]) -> Callable[[Command], Command]:
    """Adds the flags to a click command. A flag that is in several groups is added once."""

    def decorate(command: Command) -> Command:
        unique = {flag.name: flag for group in groups for flag in group}
        for flag in reversed(unique.values()):
            # A switch that is unset by default takes the server's value, so it can also be off.
            off = f"/--no-{flag.name}" if flag.type is bool and flag.default is None else ""
            command = click.option(
                flag.key,
                *(f"--{name}{off}" for name in (flag.name, flag.short_name) if name),
                type=flag.type,
                is_flag=flag.type is bool,
                multiple=isinstance(flag.type, Repeated),
                default=flag.default,
                show_default=True,
                envvar=[f"TANDEM_{name.upper()}" for name in (flag.key, flag.short_name) if name],
                callback=lambda _, __, value, flag=flag: flag.check_not_empty(value),
                help=flag.help,
            )(command)
        return command

    return decorate


def as_arguments(flags: Iterable[Flag], values: Mapping[str, object]) -> list[str]:
    """Writes the flags that have a value as arguments for a child process."""
    arguments = []
    for flag in flags:
        value = values.get(flag.key)
        if value is True:
            arguments.append(f"--{flag.name}")
        elif value is not None and value is not False:
            arguments.append(f"--{flag.name}={format_value(value)}")
    return arguments


def device_for(device: str, kernels: str) -> str:
    """If --kernels names CPU kernels, `--device auto` means the CPU."""
    return "cpu" if device == "auto" and kernels not in ("auto", "triton") else device


class _Color(click.ParamType[Any]):
    name = "r,g,b"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        channels = value.split(",")
        if len(channels) != 3 or not all(c.strip().isdecimal() and int(c) < 256 for c in channels):
            self.fail("not three numbers from 0 to 255, such as 0,0,0", param, ctx)
        return tuple(map(int, channels))


def _media_flag(key: str, option: media_options.Option) -> Flag:
    name = key.replace("_", "-")
    match option.type:
        case media_options.Choice() as choice:
            return Flag(name, click.Choice(choice.spellings), choice.default, option.help)
        case media_options.Color():
            return Flag(name, _Color(), None, option.help)
        case media_options.Switch():
            return Flag(name, bool, None, option.help)
        case media_options.Pages():
            return Flag(name, str, None, option.help)
        case media_options.Number(proto_type="double"):
            return Flag(name, float, None, option.help)
        case number:
            minimum = -1 if number.allows_every_frame else int(number.minimum)
            return Flag(name, Integer(minimum), None, option.help)


model_argument = click.argument("model", default=DEFAULT_MODEL, envvar="TANDEM_MODEL")
MODEL = Flag("model", str, DEFAULT_MODEL, "A Hugging Face model name or a folder.")
CHAT_TEMPLATE_KWARGS = Flag(
    "chat-template-kwargs", JsonObject(), None, "Chat template variables, such as enable_thinking."
)
LOG_LEVEL = Flag(
    "log-level", click.Choice(["debug", "info", "warning", "error"]), "info", "How much to log."
)

# These configure the process around a tier (see TierProcess), so they are in no tier's Settings.
PROCESS = (
    LOG_LEVEL,
    Flag(
        "watchdog-timeout", SECONDS, 60, "Seconds without progress after which a busy tier exits."
    ),
    Flag("drain-timeout", SECONDS, 25, "Seconds that open requests have to finish after SIGTERM."),
    Flag("exit-with-stdin", bool, False, "Stop when standard input closes.", set_by_launcher=True),
)
_METRICS_PORT = Flag(
    "metrics-port", PORT, None, "The port for /metrics, /health and /ready.", set_by_launcher=True
)
GATEWAY = flags_of(gateway.Settings)
TIER_COMMANDS = {
    "gateway": (*GATEWAY, *PROCESS),
    "encoder": (*flags_of(encoder.Settings), _METRICS_PORT, *PROCESS),
    "decoder": (*flags_of(decoder.Settings), _METRICS_PORT, *PROCESS),
}

_REPLICAS = (
    Flag("encoders", COUNT, 1, "How many encoders to run."),
    Flag("decoders", COUNT, 1, "How many decoders to run."),
    Flag("encoder-devices", Devices(), None, "The devices of all encoders. Overrides --device."),
    Flag("decoder-devices", Devices(), None, "The devices of all decoders. Overrides --device."),
)
# The flags of `tandem serve`, which are also the keywords of `tandem.launch`.
SERVING_BY_KEY = {
    flag.key: flag
    for flag in (*GATEWAY, *_REPLICAS, *TIER_COMMANDS["decoder"], *TIER_COMMANDS["encoder"])
    if not flag.set_by_launcher
}
SERVING = tuple(SERVING_BY_KEY.values())
QUANTIZATION = SERVING_BY_KEY["quantization"]

CHECKPOINT = flags_of(CheckpointSettings)
COMPUTE = flags_of(ComputeSettings)
MEMORY = flags_of(decoder.MemorySettings)
MEDIA_LIMITS = flags_of(encoder.MediaLimitSettings)
MEDIA_OPTIONS = (
    *(
        _media_flag(key, option)
        for kind in (media_options.IMAGE, media_options.ANY_KIND, media_options.VIDEO)
        for key, option in media_options.OPTIONS.items()
        if option.kind == kind
    ),
    SERVING_BY_KEY["max_media_tokens"],
)
