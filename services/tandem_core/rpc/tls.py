"""TLS certificates. They are checked before use, and reloaded when their files change."""

import logging
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import grpc

from tandem_core.errors import StartupError

_HANDSHAKE_ROUNDS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Trust:
    """A caller's TLS settings. The certificates and the key are PEM."""

    authorities: bytes | None = None  # By default, the public ones.
    server_name: str | None = None  # By default, the host that is dialled.
    chain: bytes | None = None
    key: bytes | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authorities, self.key, self.chain)


@dataclass(frozen=True, slots=True)
class _Loaded:
    context: ssl.SSLContext
    name: str | None
    chain: bytes
    key: bytes
    authorities: bytes | None = None


class Certificate:
    """A server's certificate. With `authorities`, it is for mutual TLS, as server and as caller."""

    def __init__(
        self, chain: Path, key: Path, authorities: Path | None = None, name: str | None = None
    ) -> None:
        self.chain_file, self._key, self._authorities = chain, key, authorities
        self._name = name
        self._reloading = threading.Lock()  # gRPC calls back from its own threads.
        self._contents = self._read()
        self._loaded = self._load()
        self._last_warning = ""

    @classmethod
    def of_api(cls, certfile: str | None, keyfile: str | None) -> "Certificate | None":
        if certfile is None:
            if keyfile is not None:
                raise StartupError("--ssl-keyfile needs --ssl-certfile.")
            return None
        return cls(Path(certfile), Path(keyfile or certfile))

    @classmethod
    def of_tier(cls, folder: str | None, name: str) -> "Certificate | None":
        if folder is None:
            return None
        if not name:
            raise StartupError("--tier-tls-name is empty. Give a name that the certificates have.")
        return cls(Path(folder, "tls.crt"), Path(folder, "tls.key"), Path(folder, "ca.crt"), name)

    def trust(self) -> Trust:
        """Returns settings for calling a server. They trust our CAs, or else this certificate."""
        loaded = self._current()
        if loaded.authorities:
            return Trust(loaded.authorities, self._name, loaded.chain, loaded.key)
        return Trust(loaded.chain, loaded.name)

    def for_grpc(self) -> grpc.ServerCredentials:
        in_use = self._current()

        def configuration() -> grpc.ServerCertificateConfiguration:
            pairs = [(in_use.key, in_use.chain)]
            return grpc.ssl_server_certificate_configuration(pairs, in_use.authorities)

        def renewed() -> Any:
            nonlocal in_use
            before, in_use = in_use, self._current()
            return None if in_use is before else configuration()

        return grpc.dynamic_ssl_server_credentials(
            configuration(), renewed, require_client_authentication=bool(self._authorities)
        )

    def for_http(self) -> ssl.SSLContext:
        def renew(connection: Any, *_: object) -> None:
            connection.context = self._current().context

        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = renew  # Called at every handshake, with or without a name.
        return context

    def _current(self) -> _Loaded:
        """Reloads changed files. The old ones stay in use if the new ones are unusable."""
        with self._reloading:
            try:
                if (contents := self._read()) != self._contents:
                    self._loaded, self._contents = self._load(), contents
                    log.info("Now using the new certificate in %s", self.chain_file)
                self._last_warning = ""
            except StartupError as error:
                if str(error) != self._last_warning:
                    log.warning("Keeping the old certificate. %s", error)
                self._last_warning = str(error)
            return self._loaded

    def _read(self) -> list[bytes]:
        return [_bytes_of(path) for path in (self.chain_file, self._key, self._authorities) if path]

    def _load(self) -> _Loaded:
        """Tests the files in a handshake, because gRPC's own errors name no file and no cause."""
        contents = self._read()
        trusted = self._authorities or self.chain_file
        server, client = map(self._context, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
        client.check_hostname = self._name is not None
        _trust_only(client, trusted)
        if self._authorities:
            _trust_only(server, trusted)
        try:
            certificate = _handshake(server, client, self._name)
        except ssl.SSLError as error:
            reason = str(getattr(error, "verify_message", None) or error.reason).rstrip(".")
            message = f"Peers would refuse {self.chain_file}: {reason}."
            if self._authorities:
                message += (
                    f" It must be signed by {trusted}, be for both servers and clients, and have "
                    f"the name {self._name!r} (--tier-tls-name)."
                )
            raise StartupError(message) from None
        if self._read() != contents:
            raise StartupError(f"{self.chain_file} changed while it was being read.")
        return _Loaded(server, _first_name_in(certificate), *contents)

    def _context(self, side: Any) -> ssl.SSLContext:
        def refuse_password() -> NoReturn:  # OpenSSL would ask for it on the terminal.
            raise StartupError(f"{self._key} is encrypted. Give a key with no password.")

        # The chain is checked alone first, so that an error can name the right file.
        _trust_only(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self.chain_file)
        context = ssl.SSLContext(side)
        try:
            context.load_cert_chain(self.chain_file, self._key, refuse_password)
        except OSError as error:
            reason = f" ({why})" if (why := getattr(error, "reason", None)) else ""
            raise StartupError(
                f"{self._key} does not hold the private key of {self.chain_file}, as PEM{reason}."
            ) from None
        return context


def authorities_in(path: Path) -> bytes:
    authorities = _bytes_of(path)
    _trust_only(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), path)
    return authorities


def _bytes_of(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # A pipe could not be read again.
            raise StartupError(f"{path} is not a file.")
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def _trust_only(context: ssl.SSLContext, path: Path) -> None:
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # Like gRPC, accept an intermediate CA.
    try:
        context.load_verify_locations(path)
    except OSError:
        raise StartupError(f"{path} holds no certificate as PEM, or a damaged one.") from None


def _handshake(server: ssl.SSLContext, client: ssl.SSLContext, name: str | None) -> Any:
    """Runs a handshake in memory. Returns the server's certificate as the client saw it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    for end in ends * _HANDSHAKE_ROUNDS:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def _first_name_in(certificate: Any) -> str | None:
    fields = [*certificate.get("subjectAltName", ()), *(rdn[0] for rdn in certificate["subject"])]
    names = (value for kind, value in fields if kind in ("DNS", "IP Address", "commonName"))
    return next((name.replace("*", "tandem") for name in names), None)
