"""Each API key has its own limits and its own label, across a gateway's processes."""

import asyncio
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tandem
from tandem_core.errors import StartupError
from tandem_gateway.api.key_limits import limits_by_label
from tandem_gateway.auth import ApiKeys
from tandem_gateway.settings import Settings
from tests.gateway.multiprocess.processes import Processes, metric
from tests.gateway.multiprocess.test_shared_state import salt_of
from tests.support.messages import scene, user
from tests.support.patience import PATIENCE_S, eventually
from tests.support.tiers.cues import holding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the flag needs Linux")

KEYS = {"one": "k=1:secret", "free": "k=2:secret", "poor": "k=3:secret", "job": "k=4:secret"}
LIMITS = {"free": {"requests": None}, "poor": {"tokens_per_minute": 1}}
LASTING = {"max_tokens": 500, "cache_salt": "held"}


def bearer(label):
    return {"Authorization": f"Bearer {KEYS[label]}"}


@pytest.fixture(scope="module")
def _gateway(tiers, _server):
    keys = {"api_key": ",".join(KEYS.values()), "api_key_labels": ",".join(KEYS)}
    return Processes(tiers, _server, max_requests_per_key=1, key_limits=json.dumps(LIMITS), **keys)


@pytest.fixture
def gateway(_gateway):
    yield _gateway
    _gateway.disconnect()


def refusals(server, label):
    return metric(server, "tandem_gateway_key_requests_total", key=label, outcome="overloaded")


def test_a_key_at_its_limit_of_requests_gets_429_and_the_clients_wait(gateway):
    first, second = gateway.both(headers=bearer("one"))
    options = {"address": gateway.tier.address, "api_key": KEYS["one"]}

    async def ask_async():
        async with tandem.AsyncClient(**options) as client:
            return await client.ask("Hi", max_tokens=1)

    with tandem.Client(**options) as client, ThreadPoolExecutor(2) as threads:
        with holding(salt_of(KEYS["one"], "held")), first.stream(user("Hi"), **LASTING) as chunks:
            next(chunks)
            response = second.post(user("Hi"))
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert "--max-requests-per-key" in response.text
            assert metric(second, "tandem_gateway_key_open_requests", key="one") == 1
            assert gateway.at(gateway.children()[1], headers=bearer("free")).ask(user("Hi"))
            with pytest.raises(tandem.Overloaded, match="--max-requests-per-key"):
                client.ask("Hi", max_wait=0)
            waiting = [threads.submit(client.ask, "Hi", max_tokens=1)]
            waiting.append(threads.submit(asyncio.run, ask_async()))
            eventually(lambda: refusals(second, "one") >= 6)
        assert all(each.result(PATIENCE_S).finish_reason for each in waiting)


def test_requests_one_after_another_never_meet_a_limit_of_one(gateway):
    for server in gateway.both(headers=bearer("job")) * 10:
        assert server.post(user("Hi"), max_tokens=1).is_success


def test_a_key_that_has_used_its_tokens_is_told_how_long_to_wait(gateway):
    first, second = gateway.both(headers=bearer("poor"))
    used = first.ask(user("Hi"))["usage"]["total_tokens"]
    response = second.post(user("Hi"))
    assert response.status_code == 429 and "--max-tokens-per-minute" in response.text
    assert 60 * (used - 1) - PATIENCE_S < int(response.headers["retry-after"]) <= 60 * (used - 1)
    assert second.http.post("/tokenize", json={"messages": [user("Hi")]}).is_success
    client = tandem.Client(gateway.tier.address, api_key=KEYS["poor"])
    with client, pytest.raises(tandem.Overloaded) as caught:
        client.ask("Hi")
    assert caught.value.retry_after_s > 120
    assert metric(second, "tandem_gateway_key_tokens_total", key="poor", kind="completion") == 24


def test_a_job_waits_for_its_keys_limit_past_its_outage_timeout(gateway, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(4):
        scene(seed, (64, 64)).save(folder / f"{seed}.png")
    first, second = gateway.both(headers=bearer("job"))
    client = tandem.Client(gateway.tier.address, api_key=KEYS["job"])
    options = {"prompt": "Hi", "max_tokens": 2, "outage_timeout": 0.01}
    with client, ThreadPoolExecutor(1) as threads:
        with holding(salt_of(KEYS["job"], "held")), first.stream(user("Hi"), **LASTING) as chunks:
            next(chunks)
            job = threads.submit(
                tandem.run_batch, client, folder, tmp_path / "out.jsonl", **options
            )
            eventually(lambda: job.done() or refusals(second, "job") >= 7)
        job.result(PATIENCE_S)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 4


def test_metrics_and_log_lines_have_the_label_and_nothing_of_the_key(gateway):
    server = gateway.at(gateway.children()[0], headers=bearer("free"))
    request_id = server.post(user("Hi")).headers["x-request-id"]
    lines = eventually(
        lambda: [each for each in gateway.log.split("\n")[:-1] if request_id in each]
    )
    assert json.loads(lines[0])["key"] == "free"
    exported = server.http.get("/metrics").text + gateway.log
    assert 'key="free"' in exported and "secret" not in exported
    assert hashlib.sha256(KEYS["free"].encode()).hexdigest()[:12] not in exported


def test_keys_without_labels_are_numbered():
    assert ApiKeys("a:b,c=d").authenticate(["Bearer c=d"]).label == "key-2"


@pytest.mark.parametrize(
    ("labels", "limits", "words"),
    [
        ("a", None, "1 labels for 2 API keys"),
        ("a,b c", None, "Label 2"),
        ("a,is-first-secret", None, "holds an API key"),
        ("a,b", {"first-secret": {}}, "The labels are: a, b"),
        ("a,b", {"a": {"request": 1}}, "wrong entry for a"),
        ("a,b", {"a": {"requests": 0}}, "wrong entry for a"),
    ],
)
def test_wrong_labels_and_limits_stop_the_start_without_showing_a_key(labels, limits, words):
    with pytest.raises(StartupError, match=words) as caught:
        keys = ApiKeys("first-secret,second-secret", labels)
        limits_by_label(Settings(model="", key_limits=limits), keys.labels)
    assert "secret" not in str(caught.value)
