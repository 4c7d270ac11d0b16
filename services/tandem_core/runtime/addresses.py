"""HOST:PORT addresses: writing them, parsing them and listening on them."""

import os
import socket

from tandem_core.errors import StartupError

LOOPBACK = "127.0.0.1"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_and_port(target: str, flag: str) -> tuple[str, int]:
    host, _, port = target.removeprefix("dns:///").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartupError(f"{flag} takes HOST:PORT, or several with commas, not {target!r}.")
    return host.strip("[]"), int(port)


def listen_on(host: str, port: int, flag: str, *, reuse_port: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # On ::, gRPC takes IPv4 connections too. Python's default is IPv6 only.
    takes_both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host, port), family=family, reuse_port=reuse_port, dualstack_ipv6=takes_both
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(
            f"Cannot listen on {format_address(host, port)}: {reason}. Change {flag} or --host."
        ) from error
