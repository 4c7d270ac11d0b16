"""Who may call, and keeping callers with different keys apart."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem_core.api.api_keys import keys_in
from tandem_core.errors import InvalidApiKey
from tandem_core.v1.gateway_pb2 import Completion


@dataclass(frozen=True, slots=True)
class Tenant:
    """All who call with one key, or everybody where there are no keys."""

    key_digest: bytes = field(default=b"", repr=False)

    def scope(self, completion: Completion) -> None:
        """Every cache goes by the salt, so it becomes one that only this key can arrive at."""
        if self.key_digest:
            salt = completion.cache_salt.encode()
            completion.cache_salt = hmac.digest(self.key_digest, salt, "sha256").hex()


class Keys:
    def __init__(self, listed: str | None) -> None:
        self._digests = [] if listed is None else [_digest(key) for key in keys_in(listed)]

    @property
    def are_needed(self) -> bool:
        return bool(self._digests)

    def tenant_of(self, authorizations: Sequence[str]) -> Tenant:
        """Takes the values of a request's Authorization headers."""
        if not self.are_needed:
            return Tenant()
        words = authorizations[0].split() if len(authorizations) == 1 else []
        if len(words) != 2 or words[0].lower() != "bearer":
            raise InvalidApiKey(
                "This server needs an API key, in one header: `Authorization: Bearer KEY`. "
                "Tandem's own clients take it as api_key, --api-key or TANDEM_API_KEY."
            )
        # Digests have one length, and all are compared, so the time taken tells nothing.
        given = _digest(words[1])
        if not sum(hmac.compare_digest(given, known) for known in self._digests):
            raise InvalidApiKey("The API key is not one of this server's. Ask its operator.")
        return Tenant(given)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
