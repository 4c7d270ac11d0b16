"""From a list of names to the addresses of replicas."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import Future

from tandem_core.runtime.addresses import format_address, host_and_port

_LOOKUP_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


class Discovery:
    """Every address of every HOST:PORT in a list, as a headless Service has one for each pod."""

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
        """A failure keeps what was found before: a name server's outage is not the replicas'."""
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
    """In a thread of its own: one that hangs must not use up those that requests need."""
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
