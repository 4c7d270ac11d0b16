"""Finds the addresses of replicas through DNS."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import Future

from tandem_core.runtime.addresses import format_address, host_and_port

_LOOKUP_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


class Discovery:
    """Resolves each HOST:PORT to all its addresses. A headless Service has one for each pod."""

    def __init__(self, targets: str, flag: str) -> None:
        self.targets = targets
        self._found: dict[tuple[str, int], set[str]] = {
            host_and_port(target.strip(), flag): set() for target in targets.split(",")
        }
        self._failing: set[str] = set()
        self._lookups: dict[tuple[str, int], Future[set[str]]] = {}

    async def addresses(self) -> set[str]:
        await asyncio.gather(*(self._look_up(*target) for target in self._found))
        return set().union(*self._found.values())

    async def _look_up(self, host: str, port: int) -> None:
        """If DNS fails, the earlier addresses are kept, because the replicas may still be up."""
        if (host, port) not in self._lookups or self._lookups[host, port].done():
            self._lookups[host, port] = _start_lookup(host, port)
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                self._found[host, port] = await asyncio.wrap_future(self._lookups[host, port])
            self._failing.discard(host)
        except (OSError, UnicodeError) as error:
            if host not in self._failing:
                log.warning("Cannot look up %s: %s", host, str(error) or "no answer")
            self._failing.add(host)


def _start_lookup(host: str, port: int) -> Future[set[str]]:
    """Uses a new thread, so that a hung look-up cannot block the pool that requests need."""
    found: Future[set[str]] = Future()
    found.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found.set_result({format_address(str(entry[4][0]), port) for entry in entries})
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=look_up, name="look-up", daemon=True).start()
    return found
