"""Ports for processes that bind them seconds later, or again after a restart.

The system would hand such a port out again meanwhile, so these lie below the range that it uses.
"""

import socket
import threading
from contextlib import suppress

_BLOCK = 200


def _listen(port):
    return socket.create_server(("127.0.0.1", port))


def _each_once():
    """A block's first port stays bound, which keeps other test processes out of the block."""
    claims = []
    for first in range(20_000, 30_000, _BLOCK):
        try:
            claims.append(_listen(first))
        except OSError:
            continue
        for port in range(first + 1, first + _BLOCK):
            with suppress(OSError):
                _listen(port).close()
                yield port


_ports, _taking = _each_once(), threading.Lock()


def free_ports(count):
    with _taking:
        return [next(_ports) for _ in range(count)]
