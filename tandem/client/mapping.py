"""What the two clients' `map` methods share: reading an item, and ordering the answers."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from concurrent import futures
from typing import Any, Generic, TypeAlias, TypeVar

from tandem.client.inputs import MapItem
from tandem.client.requests import Request
from tandem.client.results import Answer
from tandem.client.target import Route, Target
from tandem_core.errors import InvalidRequest, TandemError

DEFAULT_CONCURRENCY = 16
# While the next answer is slow, later ones wait for it. This bounds them, in units of concurrency.
_LOOKAHEAD = 4

Outcome: TypeAlias = Answer | TandemError
Future = TypeVar("Future", futures.Future[Outcome], asyncio.Future[Outcome])


def check(items: object, concurrency: int, options: Mapping[str, Any]) -> None:
    """Raises for a mistake that would fail every item."""
    if isinstance(items, str | bytes | Mapping):
        raise InvalidRequest(f"map takes many prompts, not one {type(items).__name__}.")
    if not isinstance(concurrency, int) or concurrency < 1:
        raise InvalidRequest(
            f"concurrency must be 1 or more, not {concurrency!r}.", param="concurrency"
        )
    Request("", (), {key: options[key] for key in options.keys() - {"timeout", "max_wait"}})


def prepare(target: Target, item: MapItem, shared: Mapping[str, Any]) -> tuple[Route, Request]:
    """Must end before the next item is read, as an iterator may reuse or close its pictures."""
    prompt: Any = item
    options, media = dict(shared), []
    if isinstance(item, Mapping):
        options |= item
        if (prompt := options.pop("messages", None)) is None:
            raise InvalidRequest('A dict in map needs "messages".', param="messages")
    elif isinstance(item, tuple) and item and isinstance(item[0], str | list | tuple):
        prompt, *media = item
    timeout, max_wait = options.pop("timeout", None), options.pop("max_wait", None)
    request = Request(prompt, media, options)
    route = target.route(timeout, max_wait)
    route.waits_for_room = True
    return route, request


class InOrder(Generic[Future]):
    """The calls whose answers have not been yielded yet, and the progress bar."""

    def __init__(self, items: object, concurrency: int, progress: bool | None) -> None:
        from tqdm.auto import tqdm

        self.running: set[Future] = set()
        self._waiting: deque[Future] = deque()
        self._concurrency = concurrency
        self._failures = 0
        self._bar = tqdm(
            total=len(items) if isinstance(items, Sized) else None,
            unit="answer",
            disable=None if progress is None else not progress,
        )

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        limit = self._concurrency
        return len(self.running) < limit and len(self._waiting) < _LOOKAHEAD * limit

    def add(self, call: Future) -> None:
        self.running.add(call)
        self._waiting.append(call)

    def ready(self) -> Iterator[Outcome]:
        """Yields the answers that have no unfinished call before them."""
        for call in [call for call in self.running if call.done()]:
            self.running.remove(call)
            if isinstance(call.result(), TandemError):
                self._failures += 1
                self._bar.set_postfix(failed=self._failures, refresh=False)
            self._bar.update()
        while self._waiting and self._waiting[0] not in self.running:
            yield self._waiting.popleft().result()

    def close(self) -> None:
        self._bar.close()
