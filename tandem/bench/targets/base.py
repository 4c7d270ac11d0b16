"""What a run needs to know about the server under test, for both HTTP and gRPC."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tandem.bench.targets.reply import Reply
from tandem.bench.workload.requests import Request

Send = Callable[[], Awaitable[Reply]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The options of every request. The fields are the command's flags."""

    output_len: int
    ignore_eos: bool | None  # None sends it only to servers that are known to accept it.
    temperature: float
    media: Mapping[str, Any]  # The media options that the user gave.
    extra_body: Mapping[str, Any]
    use_caches: bool
    timeout: float

    def for_tandem(self) -> dict[str, Any]:
        """Call this for each request. A new cache_salt keeps requests from sharing caches."""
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
    ignores_eos: bool  # Whether requests set ignore_eos. The server may still not obey.
    prepare: Callable[[Request], Send]  # Builds the request before timing starts.
