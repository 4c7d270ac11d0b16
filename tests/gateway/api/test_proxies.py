"""What proxies, load balancers, browsers and Java's HttpClient send."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tandem_core.errors import StartupError
from tandem_gateway.api.http.middleware.cors import origins_of
from tandem_gateway.api.http.middleware.proxies import prefix_of
from tests.support.media.drawing import encoded
from tests.support.messages import scene, user
from tests.support.patience import PATIENCE_S
from tests.support.tiers.cluster import body_of

PAGE = "https://app.example.com"
KEY, SPENT_KEY = {"Authorization": "Bearer one"}, {"Authorization": "Bearer two"}
CHAT = body_of([user("Hi")], {"max_tokens": 2})


@pytest.fixture(scope="module")
def proxied(tiers, _server):
    return tiers.gateway(
        _server,
        root_path="/team/vision/",
        allowed_origins=f"{PAGE}/,http://localhost:3000",
        api_key="one,two",
        key_limits='{"key-2": {"tokens_per_minute": 1}}',
        max_body_mb=0.001,
    ).http


@pytest.mark.parametrize("prefix", ["", "/team/vision"], ids=["removed", "kept"])
def test_every_route_works_whether_or_not_the_proxy_removes_the_prefix(proxied, prefix):
    for public in ("/", "/page/app.js", "/health", "/ready", "/metrics"):
        assert proxied.get(prefix + public).status_code == 200, public
    assert "/team/vision/openapi.json" in proxied.get(f"{prefix}/docs").text
    assert proxied.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/team/vision"}]
    assert proxied.get(f"{prefix}/v1/models").status_code == 401
    photo = {"file": encoded(scene(1), "PNG") + bytes(2000)}  # Past --max-body-mb.
    file_id = proxied.post(f"{prefix}/v1/files", files=photo, headers=KEY).json()["id"]
    body = CHAT | {"messages": [user({"type": "file", "file": {"file_id": file_id}})]}
    response = proxied.post(f"{prefix}/v1/chat/completions", json=body, headers=KEY)
    assert response.json()["id"] == f"chatcmpl-{response.headers['x-request-id']}"


def test_the_prefix_alone_leads_to_the_chat_page_and_counts_only_once(proxied):
    assert proxied.get("/team/vision").headers["location"] == "/team/vision/"
    assert proxied.get("/team/vision/team/vision/v1/models", headers=KEY).status_code == 404


@pytest.mark.parametrize("path", ["https://example.com/a", "/a b", "/a/../b", "/v1", "page"])
def test_a_prefix_that_cannot_work_is_refused(path):
    with pytest.raises(StartupError, match="--root-path"):
        prefix_of(path)


def test_only_an_allowed_origin_passes_the_preflight_which_needs_no_key(proxied, server):
    def preflight(http, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
        return http.options("/v1/chat/completions", headers=headers)

    allowed = preflight(proxied, PAGE)
    assert allowed.is_success and allowed.headers["access-control-allow-origin"] == PAGE
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    for refused in (preflight(proxied, "https://other.example"), preflight(server.http, PAGE)):
        assert refused.is_error and "access-control-allow-origin" not in refused.headers


def test_a_page_can_read_streams_and_refusals(proxied):
    for status, key, fields in (
        (200, SPENT_KEY, {"stream": True}),
        (429, SPENT_KEY, {}),
        (401, {}, {}),
        (400, KEY, {"n": 0}),
        (413, KEY, {"user": "u" * 2000}),
    ):
        headers = key | {"Origin": PAGE}
        response = proxied.post("/v1/chat/completions", json=CHAT | fields, headers=headers)
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == PAGE
        assert "Retry-After" in response.headers["access-control-expose-headers"]


def test_origins_are_compared_as_browsers_write_them():
    assert origins_of('["*"]') == origins_of("*") == ["*"]
    assert origins_of("HTTPS://A.example:443/, http://b:81") == ["https://a.example", "http://b:81"]
    for wrong in ("app.example.com", "https://a.example/chat", "https://*.example.com"):
        with pytest.raises(StartupError, match="--allowed-origins"):
            origins_of(wrong)


@pytest.mark.parametrize("path", ["/health", "/ready", "/", "/v1/models", "/missing"])
def test_head_is_answered_as_get_is_but_with_no_body(server, path):
    head, get = server.http.head(path), server.http.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert head.headers["content-length"] == str(len(get.content))


def test_the_list_of_models_gives_the_context_length(server):
    [model] = server.http.get("/v1/models").json()["data"]
    assert model["max_model_len"] == server.decoder_state().max_model_len


def test_a_request_that_offers_an_upgrade_keeps_its_body(server):
    body = json.dumps(CHAT | {"user": "u" * 100_000}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: t\r\nContent-Type: application/json\r\n"
    head += b"Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\nConnection: Upgrade, HTTP2-Settings"
    sized = b"\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    chunked = b"\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    expected = server.ask(user("Hi"), max_tokens=2).tokens
    address = "127.0.0.1", server.http.base_url.port
    with socket.create_connection(address, PATIENCE_S) as connection:
        for rest in (sized, chunked, b", close" + sized):
            connection.sendall(head + rest)
            with HTTPResponse(connection) as response:
                response.begin()
                assert json.load(response)["choices"][0]["token_ids"] == expected
