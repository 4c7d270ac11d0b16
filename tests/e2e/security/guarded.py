"""Certificates, and tiers that use them."""

import json
import os
import socket
import ssl
import subprocess
from contextlib import contextmanager

import httpx
import trustme

import tandem
from tandem_core.rpc.channels import open_blocking_channel
from tandem_core.rpc.tls import Certificate
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, Server, eventually
from tests.support.tiers.ports import free_ports

ALICE, BOB = "alice-7c1f0e", "bob-93d2ab"
SIGNATURE = "signature=5e3c7e7"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def run(*arguments, **variables):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
    return subprocess.run([*TANDEM, *map(str, arguments)], env=os.environ | variables, **options)


def issue(folder, authority, name="tandem", *, trusting=None, **details):
    """Fills `folder` as a Kubernetes TLS secret would."""
    folder.mkdir(exist_ok=True)
    issued = authority.issue_cert(name, **details)
    (folder / "tls.crt").write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
    issued.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "ca.crt").write_bytes(b"".join(ca.cert_pem.bytes() for ca in trusting or [authority]))
    return folder


def trust_of(folder):
    return Certificate.of_tier(folder, "tandem").trust()


def start(tiers, name, model, **flags):
    tier = tiers.start(name, model, **flags)
    if name != "gateway" and (folder := flags.get("tier_tls_dir")):
        tier.channel = open_blocking_channel(tier.address, trust_of(folder))
    return tier


def gateway_for(tiers, model, encoder, decoder, **flags):
    wiring = {"port": free_ports(1)[0], "encoder": encoder.address, "decoder": decoder.address}
    return start(tiers, "gateway", model, **wiring, **flags)


class Guarded(Server):
    """A gateway with API keys and TLS, for the given tiers. Calls use Alice's key by default."""

    def __init__(self, tiers, model, encoder, decoder, folder, **flags):
        self.api_tls = issue(folder, trustme.CA(), "127.0.0.1")
        files = {"ssl_certfile": folder / "tls.crt", "ssl_keyfile": folder / "tls.key"}
        gateway = gateway_for(
            tiers, model, encoder, decoder, api_key=f"{ALICE}, {BOB}", **files, **flags
        )
        trust = Certificate.of_api(*files.values()).trust()
        gateway.channel = open_blocking_channel(gateway.address, trust)
        super().__init__(model, gateway, encoder, decoder)
        self.url, self.address = self.url.replace("http", "https"), f"grpcs://{gateway.address}"
        self.http = self.over_https(ALICE)
        self.wait_until_ready()
        eventually(lambda: self.post({"role": "user", "content": "Hi"}).is_success)

    def spooled(self):
        return list(self.tiers[0].flags["spool_dir"].glob("*/file-*"))

    def context(self):
        return ssl.create_default_context(cafile=self.api_tls / "ca.crt")

    @contextmanager
    def connection(self):
        with (
            socket.create_connection(("127.0.0.1", self.http.base_url.port), PATIENCE_S) as plain,
            self.context().wrap_socket(plain, server_hostname="127.0.0.1") as connection,
        ):
            yield connection

    @contextmanager
    def calling(self, message):
        """Sends a request, reads nothing, and hangs up at the end."""
        body = json.dumps({"messages": [message]})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {ALICE}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        with self.connection() as connection:
            connection.sendall((head + body).encode())
            yield

    def over_https(self, key=None):
        headers = bearer(key) if key else {}
        options = {"verify": self.context(), "timeout": PATIENCE_S, "trust_env": False}
        return httpx.Client(base_url=self.url, headers=headers, **options)

    def client(self, key=ALICE, kind=tandem.Client):
        return kind(self.address, api_key=key, ssl_ca_certs=self.api_tls / "ca.crt")
