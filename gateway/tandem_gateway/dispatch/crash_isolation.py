"""Requests that crashed replicas, remembered so that sending one again crashes no more."""

import hashlib
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tandem_core.errors import CrashedReplica
from tandem_core.v1.decoder_pb2 import GenerateRequest

# Not for ever: two deaths from other causes can fall on an innocent request.
_KEPT_S = 600

log = logging.getLogger(__name__)


class Quarantine:
    def __init__(self) -> None:
        self._verdicts: dict[bytes, tuple[float, str]] = {}

    @contextmanager
    def guarding(self, request: GenerateRequest) -> Iterator[None]:
        now = time.monotonic()
        self._verdicts = {key: kept for key, kept in self._verdicts.items() if kept[0] > now}
        if self._verdicts and (verdict := self._verdicts.get(_identity(request))):
            raise CrashedReplica(f"The same request failed a short while ago. {verdict[1]}")
        try:
            yield
        except CrashedReplica as error:
            log.error("Request %s failed: %s", request.request_id, error)
            self._verdicts[_identity(request)] = time.monotonic() + _KEPT_S, str(error)
            raise


def _identity(request: GenerateRequest) -> bytes:
    same = GenerateRequest(
        namespace=request.namespace, prompt=request.prompt, sampling=request.sampling
    )
    same.sampling.ClearField("seed")  # The gateway picks another each time.
    return hashlib.sha256(same.SerializeToString(deterministic=True)).digest()
