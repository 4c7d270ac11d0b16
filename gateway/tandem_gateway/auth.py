"""API keys. Callers with different keys share no cache entry and no uploaded file."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem_core.api.api_keys import keys_in
from tandem_core.errors import InvalidApiKey, StartupError


@dataclass(frozen=True, slots=True)
class Tenant:
    """The callers that use one API key. A server without keys has a single tenant."""

    key_digest: bytes = field(default=b"", repr=False)
    # The key's name in limits, metrics and logs. Several keys may have the same one.
    label: str = field(default="", compare=False)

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
    def __init__(self, listed: str | None, listed_labels: str | None = None) -> None:
        keys = [] if listed is None else keys_in(listed)
        self._digests = [_digest(key) for key in keys]
        self._labels = _labels_of(keys, listed_labels)
        self.are_required = bool(self._digests)
        self.labels = list(dict.fromkeys(self._labels))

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
        return Tenant(given, self._labels[matches.index(True)])


def _labels_of(keys: list[str], listed: str | None) -> list[str]:
    """Labels have a flag of their own, because a key may hold any character that could mark one."""
    if listed is None:
        return [f"key-{number}" for number in range(1, len(keys) + 1)]
    labels = [label.strip() for label in listed.split(",")]
    if len(labels) != len(keys):
        raise StartupError(
            f"--api-key-labels has {len(labels)} labels for {len(keys)} API keys. Give one for "
            "each key, in the same order."
        )
    for number, label in enumerate(labels, 1):
        if not re.fullmatch(r"[\w.@:/-]{1,64}", label, re.ASCII):
            raise StartupError(
                f"Label {number} of --api-key-labels must have 1 to 64 characters from A-Z, a-z, "
                "0-9 and _.@:/-."
            )
        if any(key == label or (len(key) >= 8 and key in label) for key in keys):
            raise StartupError(
                f"Label {number} of --api-key-labels holds an API key. Labels are public."
            )
    return labels


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
