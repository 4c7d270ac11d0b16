"""A server under load, whichever protocol reaches it."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tandem.bench.targets.reply import Reply
from tandem.bench.workload.requests import Request

Send = Callable[[], Awaitable[Reply]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What goes with every request. The fields are the command's flags."""

    output_len: int
    ignore_eos: bool | None  # None is "where the server is known to take it".
    temperature: float
    media: Mapping[str, Any]  # Only those that were given.
    extra_body: Mapping[str, Any]
    use_caches: bool
    timeout: float

    def for_tandem(self) -> dict[str, Any]:
        """Call it for each request: a salt of its own keeps it out of every other's caches."""
        return {
            "temperature": self.temperature,
            "ignore_eos": self.ignore_eos is not False,
            "cache_salt": None if self.use_caches else secrets.token_hex(16),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    address: str
    protocol: Literal["grpc", "http"]
    model: str
    is_tandem: bool
    ignores_eos: bool  # Whether it is asked to.
    prepare: Callable[[Request], Send]  # Does what it can before the clock starts.
