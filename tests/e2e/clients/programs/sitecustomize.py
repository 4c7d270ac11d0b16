"""Python runs this before a program, so that no client reaches another host, even on import."""

import os
import sys


def _stay_on_loopback(event, arguments):
    """Exits, because a client would catch an exception from its telemetry or its downloads."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"The client tried to reach {host}.", flush=True)
        os._exit(1)


sys.addaudithook(_stay_on_loopback)
