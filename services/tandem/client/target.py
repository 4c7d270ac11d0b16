"""Which gateway a client calls, and how long it waits."""

import math
import time
from dataclasses import dataclass

from tandem_core.errors import InvalidRequest

DEFAULT_ADDRESS = "127.0.0.1:50051"
_LONGEST_S = 1e8  # gRPC takes a deadline that overflows its clock for one that has passed.


@dataclass(frozen=True, slots=True)
class Deadline:
    at: float = math.inf

    @property
    def remaining_s(self) -> float | None:
        left = self.at - time.monotonic()
        return None if left > _LONGEST_S else max(left, 0)


@dataclass(frozen=True, slots=True)
class Target:
    address: str
    timeout: float | None

    def __post_init__(self) -> None:
        if self.address.lower().startswith(("http://", "https://")):
            raise InvalidRequest(
                f"{self.address} is a URL. Give the gateway's gRPC address, such as "
                f"{DEFAULT_ADDRESS}.",
                param="address",
            )

    @property
    def name(self) -> str:
        return f"The gateway at {self.address}"

    def deadline(self, timeout: float | None) -> Deadline:
        seconds = self.timeout if timeout is None else timeout
        return Deadline() if seconds is None else Deadline(time.monotonic() + seconds)
