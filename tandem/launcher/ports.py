"""Reserves ports for tiers, which start to listen only when they have loaded."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tandem_core.runtime.addresses import LOOPBACK, listen_on


@contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Yields ports that Linux will not give to another program that asks for a free one.

    Each port is bound by a socket that never listens. A tier can still bind the port by its number,
    because both sockets set SO_REUSEADDR.
    """
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in held:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((LOOPBACK, 0))
        ports = [each.getsockname()[1] for each in held]
        if sys.platform != "linux":  # Other systems would not let the tier bind it.
            stack.close()
        yield ports


@contextmanager
def shared_port(host: str, port: int, flag: str) -> Iterator[None]:
    """Holds a port on Linux for processes that will listen on it with SO_REUSEPORT.

    It binds without that option, so it fails if any server listens there, or if another parent
    holds the port in this way.
    """
    with listen_on(host, port, flag) as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        held.shutdown(socket.SHUT_RD)  # It stays bound, but takes no connections.
        yield
