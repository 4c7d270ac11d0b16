import asyncio
import hashlib
import threading

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tandem
from tandem.cli.tiers import gateway
from tandem_core.errors import StartupError
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.auth import ApiKeys
from tests.e2e.security.guarded import ALICE, BOB, bearer
from tests.support.media.drawing import encoded
from tests.support.messages import image, scene, user
from tests.support.tiers.cluster import PATIENCE_S, Reply, body_of
from tests.tandem.batch.gateway_proxy import GatewayProxy

CHAT = "/v1/chat/completions"
REFUSED = {
    "none": [],
    "wrong": ["Bearer mallory"],
    "a prefix": [f"Bearer {ALICE[:-1]}"],
    "the whole list": [f"Bearer {ALICE},{BOB}"],
    "empty": ["Bearer"],
    "another scheme": [f"Basic {ALICE}"],
    "twice": ["Bearer mallory", f"Bearer {ALICE}"],
}
refused_keys = pytest.mark.parametrize(
    "headers", [[("authorization", v) for v in each] for each in REFUSED.values()], ids=REFUSED
)


@refused_keys
def test_every_http_route_but_the_open_ones_refuses_without_a_right_key(guarded, headers):
    with guarded.over_https() as http:
        described = http.get("/openapi.json").json()["paths"]
        assert described[CHAT]["post"]["security"]
        routes = {(method, path) for path in described for method in described[path]}
        routes -= {("get", path) for path in ("/health", "/ready", "/metrics")}
        assert {("post", CHAT), ("delete", "/v1/files/{file_id}")} < routes
        for method, path in (*routes, ("post", "/health"), ("get", "/unknown")):
            response = http.request(method, path, headers=headers)
            assert response.status_code == 401, (method, path)
            assert response.json()["error"]["code"] == "invalid_api_key"
            assert response.headers["www-authenticate"] == "Bearer"
            assert "mallory" not in response.text


@refused_keys
@pytest.mark.parametrize(
    "method",
    [
        *(f"tandem.v1.Gateway/{m.name}" for m in pb.DESCRIPTOR.services_by_name["Gateway"].methods),
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_every_rpc_refuses_without_a_right_key_before_any_message(guarded, method, headers):
    refused = threading.Event()
    call = guarded.tiers[0].channel.stream_stream(f"/{method}")
    with pytest.raises(grpc.RpcError) as raised:
        next(call(iter(refused.wait, True), metadata=headers, timeout=PATIENCE_S))
    refused.set()
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_http_refuses_before_any_of_the_body_is_sent(guarded):
    with guarded.connection() as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer \xff\r\n"
        connection.sendall(f"{head}Content-Length: 1000000\r\n\r\n".encode("latin-1"))
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_the_page_and_the_probes_need_no_key(guarded):
    with guarded.over_https() as http:
        for path in ("/", "/page/app.js", "/health", "/ready", "/metrics", "/docs"):
            assert http.get(path).status_code == 200, path
    health = health_pb2_grpc.HealthStub(guarded.tiers[0].channel)
    status = health.Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING


def test_all_clients_get_one_answer_with_a_key_and_a_typed_error_without(guarded, monkeypatch):
    def with_openai(key):
        options = {"base_url": f"{guarded.url}/v1", "http_client": guarded.over_https()}
        with openai.OpenAI(api_key=key, **options) as api:
            reply = api.chat.completions.create(model="", messages=[user("Hi")], max_tokens=5)
            return reply.choices[0].message.content

    def blocking(key):
        with guarded.client(key) as client:
            assert client.describe().name and client.tokenize("Hi")
            return client.ask("Hi", max_tokens=5).text

    async def awaiting(key):
        async with guarded.client(key, tandem.AsyncClient) as client:
            answer = await client.ask("Hi", max_tokens=5)
            assert await client.describe()
            return answer.text

    assert with_openai(ALICE) == blocking(BOB) == asyncio.run(awaiting(ALICE)) != ""
    with pytest.raises(openai.AuthenticationError):
        with_openai("mallory")
    for key, complaint in (("mallory", "not one of this server's"), (None, "needs an API key")):
        with pytest.raises(tandem.InvalidApiKey, match=complaint):
            blocking(key)
        with pytest.raises(tandem.InvalidApiKey, match=complaint):
            asyncio.run(awaiting(key))
    monkeypatch.setenv("TANDEM_API_KEY", f"{BOB}\n")
    assert blocking(None)


def test_one_keys_prefix_is_not_cached_for_another_on_either_protocol(guarded):
    picture, question = encoded(scene(901), "PNG"), "What is in this picture? " * 8

    def over_http(key):
        body = body_of([user(image(picture), question)], {})
        return Reply(guarded.http.post(CHAT, json=body, headers=bearer(key)).json()).cached_tokens

    def over_grpc(key, **options):
        with guarded.client(key) as client:
            return client.ask(question, picture, max_tokens=1, **options).usage.cached_tokens

    assert over_http(ALICE) == 0 < over_grpc(ALICE)
    assert over_grpc(BOB) == 0 < over_http(BOB)
    assert over_grpc(BOB, cache_salt="other") == 0


def test_a_digest_does_not_reach_or_reveal_another_keys_source(guarded):
    def is_asked_to_upload(key, data):
        source = Source(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
        message = pb.Message(role="user", parts=[pb.Part(media=pb.Media(source=source))])
        request = pb.TokenizeRequest(completion=pb.Completion(messages=[message]))
        call = guarded.gateway.Tokenize(iter([request]), metadata=tuple(bearer(key).items()))
        first = next(call)
        call.cancel()
        return first.HasField("upload")

    picture = encoded(scene(902), "PNG")
    guarded.ask(user(image(picture)))
    assert not is_asked_to_upload(ALICE, picture)
    assert is_asked_to_upload(BOB, picture)


def test_another_keys_file_is_as_one_that_does_not_exist(guarded):
    upload = {"files": {"file": ("a.png", encoded(scene(903), "PNG"))}}
    file_id = guarded.http.post("/v1/files", **upload).json()["id"]
    body = body_of([user({"type": "file", "file": {"file_id": file_id}})], {})
    path = f"/v1/files/{file_id}"

    def uses_by(key):
        with guarded.over_https(key) as http:
            used = http.post(CHAT, json=body), http.post("/tokenize", json=body)
            return [(r.status_code, r.text) for r in (*used, http.get(path), http.delete(path))]

    while_it_exists = uses_by(BOB)
    assert [status for status, _ in uses_by(ALICE)] == [200] * 4
    assert while_it_exists == uses_by(BOB)
    assert all(status == 404 and file_id in text for status, text in while_it_exists)


def test_no_salt_leads_into_the_namespace_of_another_key():
    def scoped(keys, key, salt):
        return ApiKeys(keys).authenticate([f"Bearer {key}"]).private_salt(salt)

    pairs = [("a", "bc"), ("ab", "c"), ("abc", ""), ("a", ""), ("ab", scoped("a", "a", ""))]
    assert len({scoped("a,ab,abc", *pair) for pair in pairs}) == len(pairs)
    assert scoped("a", "a", "x") == scoped("b,a", "a", "x"), "gateways must agree"
    assert scoped(None, "ignored", "x") == "x"


@pytest.mark.parametrize("listed", ["", " \n", "hunter2,", "hunter2,,x", "hunter2 x", "hunter2é"])
def test_a_key_that_is_empty_or_cannot_be_sent_is_refused_without_being_quoted(listed):
    with pytest.raises(StartupError, match=r"is empty|Use ASCII") as raised:
        ApiKeys(listed)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("flag", ["API_KEY", "SSL_CERTFILE", "TIER_TLS_DIR"])
def test_an_empty_variable_does_not_turn_a_guard_off(monkeypatch, flag):
    monkeypatch.setenv(f"TANDEM_{flag}", "")
    with pytest.raises(StartupError, match=f"TANDEM_{flag}. is empty"):
        gateway.make_context("gateway", [])


@pytest.mark.slow
@pytest.mark.parametrize("after_an_outage", [False, True])
def test_a_key_refused_in_mid_job_stops_it_and_fails_no_row(server, tmp_path, after_an_outage):
    (pictures := tmp_path / "pictures").mkdir()
    for number in range(4):
        scene(number, (48, 32)).save(pictures / f"{number}.png")

    def refuse(*_, **__):
        raise tandem.InvalidApiKey("Withdrawn.")

    def before(name, context):
        if name == "2.png" and after_an_outage:
            client.describe = refuse
            raise tandem.Unavailable("Restarting.")
        if name == "2.png":
            refuse()

    job = {"prompt": "What?", "max_tokens": 2, "concurrency": 1, "progress": False}
    with GatewayProxy(server.gateway) as proxy, tandem.Client(proxy.address) as client:
        proxy.before = before
        with pytest.raises(tandem.BatchError, match=r"Withdrawn\. The job has stopped"):
            tandem.run_batch(client, pictures, tmp_path / "out.jsonl", **job)
        assert proxy.requested_files == ["0.png", "1.png", "2.png"]
    with tandem.Client(server.tiers[0].address) as client:
        assert not tandem.run_batch(client, pictures, tmp_path / "out.jsonl", **job).failed
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 4
