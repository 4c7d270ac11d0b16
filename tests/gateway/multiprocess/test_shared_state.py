"""--api-server-count: files, limits and metrics hold across the processes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import tandem
from tandem_gateway.auth import ApiKeys
from tests.gateway.multiprocess.processes import Processes, is_gone, metric
from tests.support.media.drawing import encoded
from tests.support.messages import image, scene, user
from tests.support.metrics import metrics_text, promtool, samples_in
from tests.support.tiers.cluster import eventually, streamed_tokens
from tests.support.tiers.cues import holding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the flag needs Linux")

PNG = encoded(scene(95), "PNG")
ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob"))
OK = {"outcome": "ok"}


def salt_of(key, salt):
    """A cache_salt as the decoder sees it."""
    return ApiKeys(key).authenticate([f"Bearer {key}"]).private_salt(salt)


@pytest.fixture(scope="module")
def _gateway(tiers, _server, tmp_path_factory):
    """It has room for four small requests, and for 975 KB of one key's files."""
    limits = {"max_inflight_mb": 1.1, "files_gb": 0.0013}
    spool = tmp_path_factory.mktemp("spool")
    return Processes(tiers, _server, api_key="alice,bob", spool_dir=spool, **limits)


@pytest.fixture
def gateway(_gateway):
    yield _gateway
    _gateway.disconnect()
    eventually(lambda: not stored(_gateway))


def stored(gateway):
    return list(gateway.tier.flags["spool_dir"].glob("*/file-*"))


def upload(server, data, **fields):
    return server.http.post("/v1/files", files={"file": ("图.png", data)}, data=fields)


def named(file):
    return user({"type": "file", "file": {"file_id": file["id"]}})


def path_of(file):
    return f"/v1/files/{file['id']}"


def has_room(server, size):
    if (response := upload(server, bytes(size))).is_success:
        server.http.delete(path_of(response.json())).raise_for_status()
    return response.is_success


@contextmanager
def unfinished_post(server, path, content_type, size, start):
    """Sends only the start of a body, on the server's own connection."""
    stream = server.http.get("/health").extensions["network_stream"]
    head = f"POST {path} HTTP/1.1\r\nHost: tandem\r\nAuthorization: Bearer alice\r\n"
    stream.write(f"{head}Content-Type: {content_type}\r\nContent-Length: {size}\r\n\r\n".encode())
    stream.write(start)
    yield
    server.http.close()


def unfinished_upload(server):
    start = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + bytes(500_000)
    return unfinished_post(server, "/v1/files", "multipart/form-data; boundary=b", 900_000, start)


def test_a_file_is_used_and_deleted_through_another_process_only_by_its_owner(gateway):
    first, second = gateway.both(headers=ALICE)
    file = upload(first, PNG, purpose="vision").json()
    assert second.http.get(path_of(file)).json() == file
    assert second.http.get(path_of(file), headers=BOB).status_code == 404
    assert second.http.delete(path_of(file), headers=BOB).status_code == 404
    assert second.ask(named(file)).tokens == first.ask(user(image(PNG))).tokens

    assert second.http.delete(path_of(file)).json()["deleted"]
    assert first.refusal(named(file), status=404)["code"] == "file_not_found"
    assert first.http.get("/v1/models").json() == second.http.get("/v1/models").json()


@pytest.mark.parametrize("file_id", ["../gateway.db", "a\0b", "名", "", "' OR 1 --"])
def test_a_strange_file_id_is_not_found(gateway, file_id):
    server = gateway.at(gateway.children()[0], headers=ALICE)
    response = server.post(named({"id": file_id}))
    assert response.status_code in (400, 404), response.text


def test_a_file_that_a_cleaner_removed_is_not_found_and_gives_its_room_back(gateway):
    first, second = gateway.both(headers=ALICE)
    file = upload(first, bytes(900_000)).json()
    next(path for path in stored(gateway) if path.name == file["id"]).unlink()
    assert second.http.get(path_of(file)).status_code == 404
    eventually(lambda: has_room(first, 900_000))


def test_a_file_expires_for_all_processes_and_a_use_in_one_renews_it(gateway):
    first, second = gateway.both(headers=ALICE)
    usual = upload(first, PNG).json()
    brief = upload(first, PNG, **{"expires_after[seconds]": 1}).json()
    eventually(lambda: second.http.get(path_of(brief)).status_code == 404)
    eventually(lambda: all(brief["id"] not in path.name for path in stored(gateway)))

    second.ask(named(usual))
    assert first.http.get(path_of(usual)).json()["expires_at"] > usual["expires_at"]
    first.http.delete(path_of(usual))


def test_one_key_cannot_fill_the_disk_through_several_processes(gateway):
    first, second = gateway.both(headers=ALICE)
    file = upload(first, bytes(900_000)).json()
    assert not has_room(second, 100_000)
    assert has_room(gateway.at(gateway.children()[1], headers=BOB), 300_000)
    first.http.delete(path_of(file))


def test_the_disk_limit_is_a_total_and_counts_a_deleted_file_that_is_in_use(gateway):
    first, second = gateway.both(headers=ALICE)
    file = upload(first, PNG + bytes(600_000)).json()
    assert "--files-gb" in upload(second, bytes(600_000)).json()["error"]["message"]

    with holding(salt_of("alice", "a")), first.stream(named(file), cache_salt="a") as chunks:
        next(chunks)
        assert second.http.delete(path_of(file)).is_success
        assert stored(gateway) and not has_room(second, 600_000)
    eventually(lambda: has_room(second, 600_000))


def test_one_grpc_connection_can_use_the_whole_admission_limit_and_no_more(gateway):
    servers, question = gateway.both(headers=ALICE), user("Hi")
    with tandem.Client(gateway.tier.address, api_key="alice") as client, ExitStack() as answers:
        answers.enter_context(holding(salt_of("alice", "b")))
        options = {"cache_salt": "b", "max_tokens": 500, "ignore_eos": True}
        streams = [iter(answers.enter_context(client.stream("Hi", **options))) for _ in range(4)]
        for stream in streams:
            next(stream)
        for server in servers:
            assert "--max-inflight-mb" in server.refusal(question, status=429)["message"]
            assert metric(server, "tandem_gateway_open_requests") == 4
            assert metric(server, "tandem_gateway_open_calls", tier="decoder") == 4
            assert 4 * 2**18 < metric(server, "tandem_gateway_in_flight_bytes") < 1.1e6
    for server in servers:
        eventually(lambda server=server: server.post(question).is_success)


def test_extra_choices_count_in_the_other_process(gateway):
    first, second = gateway.both(headers=ALICE)
    options = {"n": 3, "max_tokens": 500, "cache_salt": "c"}
    with holding(salt_of("alice", "c")), first.stream(user("Hi"), **options) as chunks:
        next(chunks)
        second.ask(user("Hi"))
        second.refusal(user("Hi"), n=2, status=429)
    eventually(lambda: metric(second, "tandem_gateway_in_flight_bytes") == 0)


def test_metrics_are_totals_with_the_series_of_a_single_process(gateway, server):
    def series(text):
        samples = (each for each in samples_in(text) if "key" not in each.labels)
        return sorted((each.name, sorted(each.labels.items())) for each in samples)

    def counts(through):
        return [
            metric(through, "tandem_gateway_requests_total", **OK),
            metric(through, "tandem_gateway_tokens_total", kind="completion"),
            metric(through, "tandem_gateway_request_seconds_bucket", le="+Inf"),
            metric(through, "tandem_gateway_between_tokens_seconds_count"),
        ]

    first, second = gateway.both(headers=ALICE)
    before = counts(first)
    for through in (first, second, second):
        through.ask(user("Hi"), max_tokens=5)
    expected = [old + new for old, new in zip(before, (3, 15, 3, 12), strict=True)]
    eventually(lambda: counts(first) == counts(second) == expected)
    assert metric(first, "tandem_gateway_replicas", tier="decoder") == 1
    largest = max(child.memory_info().rss for child in gateway.children())
    assert metric(first, "tandem_gateway_memory_bytes", kind="resident") > 1.3 * largest

    text = first.http.get("/metrics").text
    assert series(text) == series(metrics_text(server.tiers[0]))
    promtool("check", "metrics", text=text)


def test_log_lines_of_both_processes_are_whole(gateway):
    def ask_often(server):
        return [server.post(user("Hi"), max_tokens=1).headers["x-request-id"] for _ in range(20)]

    def logged():
        whole = gateway.log.split("\n")[:-1]
        return {json.loads(line)["id"] for line in whole if '"event"' in line}

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(ask_often, gateway.both(headers=ALICE))
    eventually(lambda: {*first, *second} <= logged())


def test_a_killed_process_is_replaced_and_loses_only_its_open_requests(gateway):
    victim, other = gateway.children()
    survivor, doomed = (gateway.at(child, headers=ALICE) for child in (other, victim))
    file = upload(doomed, PNG).json()
    before = metric(survivor, "tandem_gateway_requests_total", **OK)
    expected = doomed.ask(named(file)).tokens
    eventually(lambda: metric(survivor, "tandem_gateway_requests_total", **OK) == before + 1)

    with ExitStack() as held:
        held.enter_context(unfinished_upload(doomed))
        eventually(lambda: any(path.stat().st_size > 450_000 for path in stored(gateway)))
        assert not has_room(survivor, 600_000)
        for _ in range(3):
            connection = gateway.at(victim, headers=ALICE)
            held.enter_context(unfinished_post(connection, "/tokenize", "application/json", 9, b""))
        eventually(lambda: metric(survivor, "tandem_gateway_open_requests") == 4)
        survivor.refusal(named(file), status=429)
        victim.kill()
        eventually(lambda: is_gone(victim))
        assert metric(survivor, "tandem_gateway_open_requests") == 0
        assert metric(survivor, "tandem_gateway_requests_total", **OK) == before + 1

    eventually(lambda: has_room(survivor, 600_000))
    replacement = gateway.at(gateway.children()[1], headers=ALICE)
    with replacement.stream(named(file)) as chunks:
        assert streamed_tokens(chunks) == expected
    eventually(lambda: metric(replacement, "tandem_gateway_requests_total", **OK) == before + 2)
    assert "of 2 stopped with signal 9. Starting it again" in gateway.log
    replacement.http.delete(path_of(file))
