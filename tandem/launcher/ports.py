"""Reserves ports for tiers, which start to listen only when their model has loaded."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

LOOPBACK = "127.0.0.1"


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
