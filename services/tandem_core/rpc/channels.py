"""gRPC channels, with the keepalive settings that detect a frozen peer."""

import math
from typing import Any, cast

import grpc

from tandem_core.rpc.tls import Trust

MAX_MESSAGE_BYTES = 64 << 20
# Between a client and a gateway. Between tiers, --replica-timeout sets it.
CLIENT_KEEPALIVE_S = 30.0
DESCRIBE_TIMEOUT_S = 10.0

_ROUND_ROBIN = '{"loadBalancingConfig": [{"round_robin": {}}]}'

Options = list[tuple[str, int | str]]


def connection_options(keepalive_s: float) -> Options:
    """For channels and servers. Calls fail when the peer has been silent for `keepalive_s`."""
    third_ms = min(math.ceil(1000 * keepalive_s / 3), 10**9)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", third_ms),
        ("grpc.keepalive_timeout_ms", 2 * third_ms),
        # Without this option, keepalive never detects a frozen peer.
        ("grpc.http2.ping_timeout_ms", 2 * third_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel_options(keepalive_s: float | None = None) -> Options:
    keepalive_s = keepalive_s or CLIENT_KEEPALIVE_S
    return [
        *connection_options(keepalive_s),
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config", _ROUND_ROBIN),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 250),
        # Despite its name, this option is the time limit of one connection attempt.
        ("grpc.min_reconnect_backoff_ms", min(math.ceil(1000 * keepalive_s), 20_000)),
    ]


def open_channel(
    target: str, keepalive_s: float | None = None, trust: Trust | None = None
) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _open(grpc.aio, target, channel_options(keepalive_s), trust))


def open_blocking_channel(target: str, trust: Trust | None = None) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, target, channel_options(), trust))


def _open(api: Any, target: str, options: Options, trust: Trust | None) -> object:
    if trust is None:
        return api.insecure_channel(target, options)
    if trust.server_name:
        options.append(("grpc.ssl_target_name_override", trust.server_name))
    return api.secure_channel(target, trust.credentials(), options)
