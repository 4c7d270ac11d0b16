"""Delivers alert events in order. They wait on disk, so the next run sends what this one could not.

Any part of the URL may be a secret, so no message has any of it, or a library's text about it.
"""

import asyncio
import logging
import os
from contextlib import suppress

import httpx

from tandem.watch.store.state import State

_TIMEOUT_S = 10
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 30
# These blame the event itself. To repeat it for ever would hold up all later events.
_REFUSALS = (400, 413, 422)
_MAX_REFUSALS = 5
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

log = logging.getLogger(__name__)


class Webhook:
    def __init__(self, url: str, state: State, added: asyncio.Event) -> None:
        self._url, self._state, self._added = url, state, added
        self._problem = ""
        self._is_stopping = asyncio.Event()

    def stop(self) -> None:
        """`run` returns when no event is left. Until then, it waits little between tries."""
        self._is_stopping.set()
        self._added.set()

    async def run(self) -> None:
        uses_proxy = httpx.URL(self._url).host not in _LOOPBACK
        transport = None if uses_proxy else httpx.AsyncHTTPTransport()
        async with httpx.AsyncClient(timeout=None, transport=transport) as client:
            while True:
                self._added.clear()
                if body := self._state.next_undelivered():
                    await self._deliver(client, body)
                    self._state.remove_next_undelivered()
                elif self._is_stopping.is_set():
                    return
                else:
                    await self._added.wait()

    async def _deliver(self, client: httpx.AsyncClient, body: str) -> None:
        wait_s, refusals = _FIRST_WAIT_S, 0
        while True:
            try:
                status = await self._post(client, body)
                if 200 <= status < 300:
                    break
                problem, refusals = f"status {status}", refusals + (status in _REFUSALS)
            except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
                problem = _cause_of(error)
            if refusals == _MAX_REFUSALS:
                log.warning("The webhook refuses this event (%s), so it is lost: %s", problem, body)
                return
            if problem != self._problem:
                log.warning("The webhook has failed (%s). Events wait for it", problem)
                self._problem = problem
            await asyncio.sleep(_FIRST_WAIT_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_stopping.wait(), wait_s - _FIRST_WAIT_S)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
        if self._problem:
            log.warning("The webhook is back")
            self._problem = ""

    async def _post(self, client: httpx.AsyncClient, body: str) -> int:
        """The response's body is never read, so it may be endless."""
        headers = {"Content-Type": "application/json"}
        async with (
            asyncio.timeout(_TIMEOUT_S),
            client.stream("POST", self._url, content=body, headers=headers) as response,
        ):
            return response.status_code


def _cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {_TIMEOUT_S} s"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return type(error).__name__
