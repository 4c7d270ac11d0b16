"""Tells a crashed peer from an unreachable one, and from a failed TLS handshake.

gRPC gives the status UNAVAILABLE for all three, and its Python API has no other field for the
cause. So this module looks for known words in the status message. No other module does.
"""

from grpc import StatusCode

from tandem_core.errors import HandshakeFailed, PeerLost, PeerOutOfReach, TandemError

_NEVER_CONNECTED = ("failed to connect", "backends failing")
_UNREACHABLE = (*_NEVER_CONNECTED, "timeout", "timed out", "connection refused")
_CLOSED = ("socket closed", "reset by peer", "broken pipe")
_BAD_HANDSHAKE = ("handshake failed", "verification check failed")
# grpc.aio replaces a call's real status with this if the call ends in a write (grpc/grpc#36066).
_WRITE_FAILED = "Internal error from Core"


def is_crash(error: TandemError) -> bool:
    """Whether a working connection broke, as it does when the peer's process dies."""
    return isinstance(error, PeerLost) and not isinstance(error, PeerOutOfReach)


def connection_error(peer: str, code: StatusCode, text: str) -> PeerLost | None:
    def mentions(phrases: tuple[str, ...]) -> bool:
        return any(phrase in text.lower() for phrase in phrases)

    if mentions(_NEVER_CONNECTED) and mentions(_CLOSED):
        # The caller sees only a closed connection, so it cannot tell these causes apart.
        return HandshakeFailed(
            peer,
            "does not answer, but closes each connection at once. A proxy or a port forwarder does "
            "that while the server behind it is down or still loading. A running server does it if "
            "only one side uses TLS (grpcs://, or --tier-tls-dir between tiers), or if it refuses "
            "the caller's certificate",
        )
    if mentions(_BAD_HANDSHAKE):
        return HandshakeFailed(peer, _handshake_problem(text))
    if text == _WRITE_FAILED:
        return PeerLost(f"{peer} ended the call during a write.", retry_after_s=1)
    if code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
        kind = PeerOutOfReach if mentions(_UNREACHABLE) else PeerLost
        return kind(f"{peer} is unavailable: {text}", retry_after_s=1)
    return None


def _handshake_problem(text: str) -> str:
    if "WRONG_VERSION_NUMBER" in text:
        return "failed the TLS handshake, since it does not use TLS"
    for prefix in ("handshake failed", "check failed", "OPENSSL_internal:", "UNAUTHENTICATED:"):
        text = text.rpartition(prefix)[2]
    reason = text.removesuffix(": OK").strip(" .:")
    return f"failed the TLS handshake ({reason}). Check its certificate's authority, name and dates"
