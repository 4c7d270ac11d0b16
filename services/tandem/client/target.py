"""Which gateway a call goes to, and where it goes next if that one is lost."""

import random

from tandem_core.deadlines import Deadline
from tandem_core.errors import Draining, InvalidRequest, PeerLost, TandemError

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Target:
    def __init__(self, address: str, timeout: float | None) -> None:
        self.address = address
        self.addresses = [each.strip() for each in address.split(",")]
        self.is_closed = False
        # Kept until it fails, so that a frozen gateway costs one wait and not one in every few.
        self.current = random.SystemRandom().choice(self.addresses)
        self._timeout = timeout
        for each in self.addresses:
            if not each or each.lower().startswith(("http://", "https://")):
                raise InvalidRequest(
                    f"{each!r} is not a gateway's gRPC address, such as {DEFAULT_ADDRESS}.",
                    param="address",
                )

    def route(self, timeout: float | None) -> "Route":
        return Route(self, Deadline.after(self._timeout if timeout is None else timeout))

    def after(self, address: str) -> str:
        return self.addresses[(self.addresses.index(address) + 1) % len(self.addresses)]


class Route:
    """One call's way through the gateways."""

    def __init__(self, target: Target, deadline: Deadline) -> None:
        self.address = target.current
        self.deadline = deadline
        self._target = target
        self._tries = 0

    @property
    def peer(self) -> str:
        return f"The gateway at {self.address}"

    def note_progress(self) -> None:
        self._tries = 0

    def move_on(self, error: TandemError) -> None:
        """Raises `error` unless another gateway may do better. One name can stand for several."""
        self._tries += 1
        is_worth_it = isinstance(error, PeerLost | Draining) and not self._target.is_closed
        if not is_worth_it or self._tries > len(self._target.addresses):
            raise error from None
        self.address = self._target.current = self._target.after(self.address)
