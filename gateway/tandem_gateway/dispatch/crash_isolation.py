"""Finds the request that crashes replicas, so that the other requests can finish.

When a decoder crashes, any of its requests may be the cause. Each one is retried, and runs alone
for some tokens. A request that is running alone in a second crash fails with CrashedReplica. The
same holds for the requests that were in the vision tower when an encoder crashed.
`Quarantine` then refuses the same request if a client sends it again.
"""

import hashlib
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tandem_core import contract
from tandem_core.errors import CrashedReplica, EmbeddingGone, TandemError
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.notices import acknowledge
from tandem_core.rpc.pool import Replica
from tandem_core.v1.decoder_pb2 import GenerateRequest, GenerateResponse
from tandem_gateway.dispatch.context import DecoderInput

# How many tokens a request runs alone after its 1st, 2nd, 3rd and any later crash. It must pass
# the point of the crash, which can be far ahead of the last token that a slow client has read.
# All other requests pause meanwhile, so the number starts small. It is still small after the 2nd
# crash, because the innocent requests usually see that one too.
_FEW_TOKENS = 8 + contract.MAX_BUFFERED_TOKENS
_TOKENS_TO_RUN_ALONE = (_FEW_TOKENS, _FEW_TOKENS, 128, 2**31)
# The quarantine ends, because two unrelated crashes can put the blame on an innocent request.
_QUARANTINE_S = 600

log = logging.getLogger(__name__)


class CrashIsolation:
    """The crashes that one choice has seen. The public attributes go into its next call."""

    def __init__(self) -> None:
        self.tokens_to_run_alone = 0
        self.is_suspect_in_encoder = False  # The encoder then reports when the tower runs it.
        self._is_alone = False
        self._decoder_crashes = 0
        self._has_crashed_an_encoder = False

    async def note_response(self, decoder: Replica, response: GenerateResponse) -> None:
        self._is_alone = response.is_alone
        if response.tokens and not response.is_alone:
            self.tokens_to_run_alone = 0
        # Acknowledge only after setting `_is_alone`. The decoder then runs, and may crash.
        if response.notice_id:
            await acknowledge(decoder.channel, response.notice_id)

    def note_failure(self, error: TandemError) -> TandemError:
        """Raises CrashedReplica if this request is the cause. Returns the error to recover from."""
        if is_crash(error):
            if self._is_alone:
                raise CrashedReplica.of("decoder")
            step = min(self._decoder_crashes, len(_TOKENS_TO_RUN_ALONE) - 1)
            self.tokens_to_run_alone = _TOKENS_TO_RUN_ALONE[step]
            self._decoder_crashes += 1
        self._is_alone = False
        if isinstance(error, CrashedReplica):  # The decoder reports that the encoder crashed.
            if self._has_crashed_an_encoder:
                raise error
            self._has_crashed_an_encoder = self.is_suspect_in_encoder = True
            return EmbeddingGone("The encoder died while its tower ran this request.")
        return error

    def note_embeddings_lost_again(self) -> None:
        """The encoder may be crashing before it can report that the tower runs this request."""
        self.is_suspect_in_encoder = True


class QuarantineEntry(NamedTuple):
    expires_at: float
    message: str


class Quarantine:
    """The requests that recently failed with CrashedReplica."""

    def __init__(self) -> None:
        self._entries: dict[bytes, QuarantineEntry] = {}

    @contextmanager
    def guard(self, request_id: str, request: DecoderInput) -> Iterator[None]:
        """Refuses a request that is in quarantine, and adds one that raises CrashedReplica."""
        entries = self._current_entries()
        if entries and (entry := entries.get(_key_of(request))):
            raise CrashedReplica(f"The same request failed a short while ago. {entry.message}")
        try:
            yield
        except CrashedReplica as error:
            log.error("Request %s failed: %s", request_id, error)
            expires_at = time.monotonic() + _QUARANTINE_S
            self._add(_key_of(request), QuarantineEntry(expires_at, str(error)))
            raise

    def _current_entries(self) -> dict[bytes, QuarantineEntry]:
        now = time.monotonic()
        self._entries = {key: each for key, each in self._entries.items() if each.expires_at > now}
        return self._entries

    def _add(self, key: bytes, entry: QuarantineEntry) -> None:
        self._entries[key] = entry


def _key_of(request: DecoderInput) -> bytes:
    message = GenerateRequest(
        namespace=request.namespace, prompt=request.prompt, sampling=request.sampling
    )
    message.sampling.ClearField("seed")  # The gateway may pick a new seed each time.
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
