"""API keys. Callers with different keys share no cache entry and no uploaded file."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem_core.api.api_keys import keys_in
from tandem_core.errors import InvalidApiKey


@dataclass(frozen=True, slots=True)
class Tenant:
    """The callers that use one API key. A server without keys has a single tenant."""

    key_digest: bytes = field(default=b"", repr=False)

    @property
    def id(self) -> bytes:
        """The tenant's name in the other tiers. It depends on nothing but the API key."""
        return self.key_digest and hashlib.sha256(b"tenant" + self.key_digest).digest()[:16]

    def private_salt(self, cache_salt: str) -> str:
        """Mixes the API key into `cache_salt`, so that tenants never share a cache entry."""
        if not self.key_digest:
            return cache_salt
        return hmac.digest(self.key_digest, cache_salt.encode(), "sha256").hex()


class ApiKeys:
    def __init__(self, listed: str | None) -> None:
        self._digests = [] if listed is None else [_digest(key) for key in keys_in(listed)]
        self.are_required = bool(self._digests)

    def authenticate(self, authorization_headers: Sequence[str]) -> Tenant:
        if not self.are_required:
            return Tenant()
        words = authorization_headers[0].split() if len(authorization_headers) == 1 else []
        if len(words) != 2 or words[0].lower() != "bearer":
            raise InvalidApiKey(
                "This server needs an API key, in one header: `Authorization: Bearer KEY`. "
                "Tandem's own clients take it as api_key, --api-key or TANDEM_API_KEY."
            )
        # Against timing attacks: all digests have one length, and every one is compared.
        given = _digest(words[1])
        matches = [hmac.compare_digest(given, known) for known in self._digests]
        if not any(matches):
            raise InvalidApiKey("The API key is not one of this server's. Ask its operator.")
        return Tenant(given)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
