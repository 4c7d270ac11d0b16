"""A server that is down, overloaded, slow or replaced, and errors that would fail every row."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tandem import Client
from tandem.batch import BatchError, BatchStopped
from tandem.batch.files import local
from tandem.batch.running import runner
from tandem.batch.running.circuit_breaker import MAX_CONSECUTIVE_FAILURES
from tandem.batch.running.concurrency import ConcurrencyLimit
from tandem_core.errors import CrashedReplica, Overloaded, TandemError, Unavailable
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.support.tiers.ports import free_ports
from tests.tandem.batch.gateway_proxy import hang
from tests.tandem.batch.jobs import ids, lines, pictures


def test_a_restart_is_survived(caption, server, tiers, tiny, output, errors, caplog, monkeypatch):
    is_killed, real = threading.Event(), local.find

    def find(root, path):
        """Blocks the last row, so that the job cannot end before the kill."""
        if path == "59.png" and threading.current_thread().name == "tandem-batch":
            is_killed.wait(PATIENCE_S)
        return real(root, path)

    monkeypatch.setattr(local, "find", find)
    _, encoder, decoder = server.tiers
    [port] = free_ports(1)
    gateway = tiers.start(
        "gateway", tiny, port=port, encoder=encoder.address, decoder=decoder.address
    )
    gateway.wait_until_listening()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(caption, pictures(60), via=gateway.address, concurrency=4)
        eventually(lambda: job.done() or (output.exists() and output.stat().st_size))
        gateway.process.kill()
        gateway.process.wait()
        is_killed.set()
        eventually(lambda: job.done() or "Waiting up to 3600 s" in caplog.text)
        gateway.start()
        job.result()
    gateway.stop()
    assert "The server is back" in caplog.text
    assert (ids(output), ids(errors)) == (list(range(60)), [])


def test_an_outage_that_does_not_end_stops_the_job_and_fails_no_row(caption, proxy, errors):
    proxy.before = lambda *_: proxy.__exit__()
    with pytest.raises(BatchStopped, match=r"no work for 0.1 s \(--outage-timeout\)"):
        caption(pictures(9), via=proxy.address, outage_timeout=0.1)
    assert ids(errors) == []


def test_a_job_backs_off_when_the_server_is_overloaded(caption, proxy, output):
    def refuse_the_first_twelve(*_):
        if len(proxy.requested_files) <= 12:
            raise Overloaded("Full.", retry_after_s=0.001)

    proxy.before = refuse_the_first_twelve
    caption(pictures(8), via=proxy.address)
    assert ids(output) == list(range(8))
    assert len(set(proxy.requested_files[:12])) <= 4


def test_concurrency_is_reached_and_not_passed(caption, proxy):
    counts, is_full = [], threading.Event()

    def wait_until_full(name, _):
        counts.append(proxy.in_flight)
        if proxy.in_flight == 9:
            is_full.set()
        if int(name.removesuffix(".png")) >= 8:
            assert is_full.wait(PATIENCE_S)

    proxy.before = wait_until_full
    assert caption(pictures(30), via=proxy.address, concurrency=9).captioned == 30
    assert max(counts) == 9


def test_a_slow_server_is_given_no_more_than_it_can_answer_in_time():
    concurrency, seconds_each, waits_s = ConcurrencyLimit(maximum=64, timeout_s=600), 16, []
    queue = [0.0] * concurrency.limit  # When each request was sent.
    for answered in range(1, 1000):
        now = answered * seconds_each
        waits_s.append(now - queue.pop(0))
        concurrency.on_answer(waits_s[-1])
        queue += [now] * (concurrency.limit - len(queue))
    assert 8 * seconds_each < max(waits_s) < 600 / 1.5


def test_a_row_fails_its_deadline_only_when_it_has_had_the_server_to_itself(
    caption, proxy, output, errors, monkeypatch
):
    tries, real = Counter(), Client.stream

    def stream(client, messages, *media, timeout, **options):
        """Only the calls that will hang keep the job's short timeout."""
        name = Path(media[0].content).name if media else "no file"
        tries[name] += 1
        is_slow = name == "0.png" or (name == "1.png" and tries[name] == 1)
        return real(
            client, messages, *media, timeout=timeout if is_slow else 2 * PATIENCE_S, **options
        )

    monkeypatch.setattr(Client, "stream", stream)
    monkeypatch.setattr(runner, "_GRACE_S", PATIENCE_S)
    proxy.before = lambda _, context: context.time_remaining() < PATIENCE_S and hang(context)
    caption(pictures(3), via=proxy.address, timeout=0.3)
    assert tries == {"no file": 1, "0.png": 3, "1.png": 2, "2.png": 1}
    [failure] = lines(errors)
    assert (ids(output), failure["id"]) == ([1, 2], 0)
    assert failure["error"]["code"] == "deadline_exceeded"
    assert "--timeout" in failure["error"]["message"]


def test_a_read_that_never_returns_does_not_hang_the_job(caption, errors, monkeypatch):
    is_over, real = threading.Event(), local.find

    def find(root, path):
        if threading.current_thread().name == "tandem-batch":
            is_over.wait()
        return real(root, path)

    monkeypatch.setattr(local, "find", find)
    monkeypatch.setattr(runner, "_GRACE_S", 0)
    monkeypatch.setattr(runner, "_MAX_RETRIES", 0)
    caption(pictures(1), timeout=0.05)
    is_over.set()
    assert "could not be read in time" in lines(errors)[0]["error"]["message"]


def test_a_row_that_brings_its_neighbours_down_fails_alone(caption, proxy, output, errors):
    def crash(name, _):
        if name == "1.png" or proxy.requested_files.count(name) <= 2:
            raise Unavailable("The decoder is gone.")

    proxy.before = crash
    caption(pictures(3), via=proxy.address)
    assert (ids(output), ids(errors)) == ([0, 2], [1])


def test_a_row_that_crashed_a_replica_is_not_sent_again(caption, proxy, errors):
    def crash(*_):
        raise CrashedReplica("It brought a replica down.")

    proxy.before = crash
    caption(pictures(1), via=proxy.address)
    assert (proxy.requested_files, lines(errors)[0]["error"]["code"]) == (
        ["0.png"],
        "crashed_replica",
    )


@pytest.mark.parametrize("name", ["same", "same.json", "same.errors.jsonl", "loop.jsonl"])
def test_an_output_that_cannot_be_the_jobs_own_is_refused(caption, folder, name):
    (folder / "loop.jsonl").symlink_to("loop.jsonl")
    with pytest.raises(BatchError, match=name) as refusal:
        caption(pictures(1), to=folder / name)
    assert refusal.type is BatchError


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_sampling_flags_are_warned_of_when_greedy(caption, caplog, temperature):
    caption(pictures(1), top_k=5, seed=0, temperature=temperature)
    assert ("no effect: --top-k, --seed" in caplog.text) == (temperature == 0)


def test_a_model_that_is_replaced_during_a_job_stops_it(caption, proxy, output, errors):
    def replace(response):
        if response.HasField("started") and len(proxy.requested_files) > 2:
            response.started.fingerprint = "newer"

    proxy.on_response = replace
    with pytest.raises(BatchStopped, match=r"model has changed from .* to newer"):
        caption(pictures(5), via=proxy.address, concurrency=1)
    assert (ids(output), ids(errors)) == ([0, 1], [])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "other"}, "'other' is not served"),
        ({"max_tokens": 5000}, "--max-tokens is 5000"),
        ({"max_tokns": 5}, "Did you mean max_tokens"),
        ({"fps": 0}, "fps must be"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "chema",
        ),
        ({"timeout": None}, "timeout must be a number"),
        ({"prompt_column": "ask"}, "no column 'ask'"),
        ({"n": 2}, "one caption for each row"),
        ({"prompt": None}, "line 1: there is no prompt"),
        ({"window": 2, "overlap": 2}, "more than --overlap"),
        ({"shard": (3, 3)}, "from 0 to N-1"),
        ({"media_root": "/"}, "None of the files exists, such as /0.png"),
    ],
)
def test_a_setting_that_is_wrong_for_every_row_fails_none(caption, folder, settings, named):
    with pytest.raises(BatchError, match=named) as refusal:
        caption(pictures(30), **settings)
    assert refusal.type is BatchError
    assert not list(folder.glob("out*"))


def test_media_that_never_fits_stops_a_new_job_but_not_one_that_has_worked(caption, errors):
    rows = [row | {"prompt": "Too long. " * 2000} for row in pictures(30)]
    with pytest.raises(BatchStopped, match=r"files in a row have failed.*context holds"):
        caption(rows, concurrency=1)
    assert len(lines(errors)) == MAX_CONSECUTIVE_FAILURES
    assert caption([{"path": "0.png"}, *rows], concurrency=1, retry_failed=True).failed == 30


def test_a_server_that_fails_everything_stops_the_job(caption, proxy, errors):
    def fail(*_):
        raise TandemError("A fault.")

    caption(pictures(1))
    proxy.before = fail
    with pytest.raises(BatchStopped, match=r"files in a row have failed.*A fault"):
        caption(pictures(80), via=proxy.address, concurrency=1)
    assert len(lines(errors)) == len(proxy.requested_files) == MAX_CONSECUTIVE_FAILURES


def test_a_disk_that_vanishes_stops_the_job_and_fails_no_row(caption, proxy, folder, errors):
    def unmount(response):
        if response.HasField("finished") and proxy.requested_files:
            for picture in folder.glob("*.png"):
                picture.unlink()

    proxy.on_response = unmount
    with pytest.raises(BatchStopped, match=r"has vanished.*0\.png"):
        caption(pictures(9), via=proxy.address, concurrency=1)
    assert ids(errors) == []
