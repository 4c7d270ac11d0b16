import datetime
import logging
import socket
from contextlib import ExitStack

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import tandem
from tandem_core.errors import HandshakeFailed, StartupError
from tandem_core.rpc.channels import open_blocking_channel
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.status import translating_errors
from tandem_core.rpc.tls import Certificate, Trust
from tandem_core.v1 import decoder_pb2, encoder_pb2
from tests.e2e.security.guarded import ALICE, Guarded, gateway_for, issue, start, trust_of
from tests.support.messages import image, scene, user
from tests.support.tiers.balancer import Balancer
from tests.support.tiers.cluster import PATIENCE_S, Server, eventually, plain_get, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.ports import free_ports

HEALTH = "/grpc.health.v1.Health/Check"
LONG_AGO = {"not_after": datetime.datetime(2001, 1, 1, tzinfo=datetime.UTC)}


def call(address, trust, method=HEALTH):
    with open_blocking_channel(address, trust) as channel, translating_errors("It"):
        return channel.unary_unary(method)(b"", timeout=PATIENCE_S)


def test_the_gateway_serves_nothing_without_tls(guarded):
    with pytest.raises(httpx.TransportError):
        plain_get(f"{guarded.url.replace('https', 'http')}/health")
    plain = tandem.Client(guarded.tiers[0].address, api_key=ALICE)
    with plain, pytest.raises(HandshakeFailed, match=r"only one side uses TLS \(grpcs://"):
        plain.describe()


@pytest.mark.parametrize("scheme", ["", "grpcs://"])
def test_a_forwarder_with_no_server_behind_it_is_named_before_tls(scheme):
    with (
        Balancer(free_ports(1)[0]) as forwarder,
        tandem.Client(scheme + forwarder.address) as client,
        pytest.raises(tandem.Unavailable) as raised,
    ):
        client.describe()
    assert "port forwarder" in str(raised.value).partition("TLS")[0]


def test_a_client_says_why_it_does_not_trust_a_server(guarded, server, tier_tls):
    ours, plain = guarded.api_tls / "ca.crt", f"grpcs://{server.tiers[0].address}"
    for address, options, complaint in (
        (guarded.address, {}, "CERTIFICATE_VERIFY_FAILED"),
        (guarded.address, {"ssl_ca_certs": tier_tls / "ca.crt"}, "CERTIFICATE_VERIFY_FAILED"),
        (guarded.address, {"ssl_ca_certs": ours, "ssl_server_name": "x.test"}, "Hostname"),
        (plain, {}, "does not use TLS"),
    ):
        client = tandem.Client(address, api_key=ALICE, **options)
        with (
            client,
            pytest.raises(tandem.Unavailable, match=f"TLS handshake.*{complaint}") as raised,
        ):
            client.ask("Hi")
        assert not is_crash(raised.value)


def test_a_client_never_falls_back_to_plain_text(tier_tls):
    for address, options, complaint in (
        ("127.0.0.1:1", {"ssl_ca_certs": tier_tls / "ca.crt"}, "Write grpcs://127.0.0.1:1"),
        ("grpcs://127.0.0.1:1,127.0.0.1:2", {}, "Write grpcs://127.0.0.1:2"),
        ("grpcs://127.0.0.1:1", {"ssl_ca_certs": tier_tls / "tls.key"}, "holds no certificate"),
        ("grpcs://127.0.0.1:1", {"ssl_ca_certs": tier_tls / "nothing"}, "Cannot read"),
        ("grpcs://127.0.0.1:1", {"api_key": "hunter\n2"}, "^The API key cannot go in a header"),
    ):
        with pytest.raises(tandem.InvalidRequest, match=complaint):
            tandem.Client(address, **options)


@pytest.mark.parametrize("place", [1, 2], ids=["encoder", "decoder"])
def test_a_tier_answers_no_call_of_a_peer_without_a_right_certificate(
    guarded, authority, tier_tls, place
):
    def presenting(issued):
        chain, key = issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()
        return Trust(authority.cert_pem.bytes(), "tandem", chain, key)

    address = guarded.tiers[place].address
    [service] = (encoder_pb2, decoder_pb2)[place - 1].DESCRIPTOR.services_by_name.values()
    assert call(address, presenting(authority.issue_cert("tandem")))
    assert call(address, trust_of(tier_tls), f"/{service.full_name}/Describe{service.name}")
    for trust in (
        None,
        Trust(authority.cert_pem.bytes(), "tandem"),
        presenting(trustme.CA().issue_cert("tandem")),
        presenting(authority.issue_cert("tandem", **LONG_AGO)),
    ):
        for method in (HEALTH, *(f"/{service.full_name}/{m.name}" for m in service.methods)):
            with pytest.raises(HandshakeFailed, match="refuses the caller's certificate") as raised:
                call(address, trust, method)
            assert not is_crash(raised.value)


def _encrypt_key(folder):
    key = serialization.load_pem_private_key((folder / "tls.key").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"x"))
    (folder / "tls.key").write_bytes(locked)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda f: (f / "ca.crt").unlink(), "Cannot read .*ca.crt: No such file"),
        (lambda f: (f / "ca.crt").write_text(""), "ca.crt holds no certificate"),
        (lambda f: (f / "tls.crt").write_text("?"), "tls.crt holds no certificate"),
        (lambda f: (f / "tls.key").write_text("?"), "tls.key does not hold the private key"),
        (lambda f: trustme.CA().private_key_pem.write_to_path(f / "tls.key"), "KEY_VALUES_MISM"),
        (_encrypt_key, "tls.key is encrypted"),
        (lambda f: issue(f, trustme.CA(), trusting=[trustme.CA()]), "tls.crt: unable to get local"),
        (lambda f: issue(f, trustme.CA(), "other"), "Hostname mismatch.*--tier-tls-name"),
        (lambda f: issue(f, trustme.CA(), **LONG_AGO), "certificate has expired"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_stop_the_start_but_not_a_running_tier(tmp_path, caplog, spoil, complaint):
    running = Certificate.of_tier(issue(tmp_path, trustme.CA()), "tandem")
    before = running.trust()
    spoil(tmp_path)
    with pytest.raises(StartupError, match=complaint):
        Certificate.of_tier(tmp_path, "tandem")
    with caplog.at_level(logging.WARNING):
        assert running.trust() == running.trust() == before
    assert caplog.text.count("Keeping the old certificate") == 1


def test_the_apis_key_may_share_its_file_and_its_chain_may_have_links(tmp_path):
    issued = trustme.CA().create_child_ca().issue_cert("*.tandem.test")
    issued.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both.pem")
    assert Certificate.of_api(both, None).trust().server_name == "tandem.tandem.test"
    with pytest.raises(StartupError, match="--ssl-keyfile needs --ssl-certfile"):
        Certificate.of_api(None, both)


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [False, True], ids=["no certificate", "another authority"])
def test_a_gateway_that_the_tiers_shut_out_says_why(guarded, tiers, tmp_path, has_tls):
    flags = {"tier_tls_dir": issue(tmp_path, trustme.CA())} if has_tls else {}
    complaint = "CERTIFICATE_VERIFY_FAILED" if has_tls else "--tier-tls-dir"
    gateway = gateway_for(tiers, guarded.model, *guarded.tiers[1:], **flags)
    gateway.wait_until_listening()
    shut_out = Server(guarded.model, gateway, *guarded.tiers[1:])
    eventually(lambda: complaint in shut_out.http.get("/ready").text)
    assert complaint in shut_out.refusal(user("Hi"), status=503)["message"]
    assert complaint in gateway.log.read_text()
    gateway.stop()


@pytest.mark.slow
def test_certificates_and_their_authority_are_replaced_under_running_tiers(tiers, tiny, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    shared = {"tier_tls_dir": (folder := issue(tmp_path / "tier_tls", old))}
    encoder = start(tiers, "encoder", tiny, **shared)
    decoder = start(tiers, "decoder", tiny, encoder=encoder.address, **shared)
    server = Guarded(tiers, tiny, encoder, decoder, tmp_path / "api_tls", **shared)
    message, old_trust, old_context = user(image(scene(930))), trust_of(folder), server.context()
    expected = server.ask(message, max_tokens=100).tokens

    with (
        ExitStack() as hold,
        server.stream(message, max_tokens=100, cache_salt=hold.enter_context(holding())) as chunks,
    ):
        issue(folder, new)
        issue(server.api_tls, new, "127.0.0.1")
        for tier in (encoder, decoder):
            assert call(tier.address, trust_of(folder))
            with pytest.raises(HandshakeFailed):
                call(tier.address, old_trust)
        with server.over_https() as http, server.client() as client:
            assert http.get("/ready").is_success and client.describe()
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            httpx.get(server.url, verify=old_context, trust_env=False, timeout=PATIENCE_S)
        hold.close()
        assert streamed_tokens(chunks) == expected

    # The gateway and the decoder must now call it with the new files.
    encoder.stop()
    encoder.start()
    eventually(lambda: server.post(user(image(scene(931)))).is_success)

    # An unfinished handshake must not delay a stop. Its own timeout is 60 s.
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)), server.connection():
        server.tiers[0].process.terminate()
        assert server.tiers[0].process.wait(30) == 0
    encoder.stop()

    # A real crash is still reported as a crash, and not as a refused handshake.
    with open_blocking_channel(decoder.address, trust_of(folder)) as channel:
        watching = channel.unary_stream(HEALTH.replace("Check", "Watch"))(b"")
        next(watching)
        decoder.process.kill()
        with pytest.raises(tandem.Unavailable) as raised, translating_errors("It"):
            list(watching)
    assert is_crash(raised.value)
