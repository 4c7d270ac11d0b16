"""Measurements on a fake clock, so that every expected value can be computed by hand."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tandem.bench import load
from tandem.bench.load import LoadGenerator, RequestRecord
from tandem.bench.report.results import results_of
from tandem.bench.targets.base import Options, Target
from tandem.bench.targets.reply import ChunkArrival, Failure, Reply
from tandem.bench.targets.sse import StreamParser
from tandem.bench.workload.requests import Workload
from tests.tandem.bench.fake_server import DONE, chunk, event, usage


def read(pieces_by_time):
    parser = StreamParser(sent_at=0)
    for at, piece in pieces_by_time.items():
        parser.add(piece, at)
    return parser.reply()


def workload(**given):
    usual = {
        "seed": 1,
        "num_prompts": 4,
        "num_warmups": 1,
        "mix": {"text": 1},
        "files": [],
        "request_rate": None,
        "max_concurrency": None,
        "prompt": None,
        "images_per_prompt": 2,
        "input_len": 8,
        "output_len": 3,
        "video_seconds": 0.2,
        "image_size": (48, 32),
        "video_size": (32, 16),
    }
    return Workload(**usual | given)


def test_a_role_an_empty_chunk_or_a_comment_is_not_a_first_token():
    reply = read(
        {
            1: chunk(role="assistant", content=""),
            2: b": still here\n\n" + chunk(content=None),
            5: chunk(content="A"),
            7: chunk(content="B"),
            8: chunk("stop"),
            9: DONE,
        }
    )
    assert (reply.first_token_s, reply.itl_s, reply.total_s, reply.text) == (5, [2], 8, "AB")


@pytest.mark.parametrize(
    "first", [{"reasoning_content": "Hm"}, {"reasoning": "Hm"}, {"content": "", "token_ids": [9]}]
)
def test_reasoning_or_a_token_without_text_is_a_first_token(first):
    assert read({3: chunk(**first), 5: chunk("stop", content="A")}).first_token_s == 3


def test_time_per_token_allows_for_chunks_of_several_tokens():
    with_ids = read({1: chunk(token_ids=[1, 2, 3]), 9: chunk("length", token_ids=[4, 5, 6, 7])})
    assert (with_ids.output_tokens, with_ids.per_token_s, with_ids.itl_s) == (7, 2, [8])

    pieces = {1: chunk(content="A"), 7: chunk(content="BCD"), 9: chunk("stop"), 10: usage(2, 5)}
    with_usage = read(pieces)
    assert (with_usage.output_tokens, with_usage.per_token_s) == (5, 2)


def test_events_are_read_however_the_network_splits_them():
    stream = (chunk(content="é\u2028") + chunk("stop") + DONE).replace(b"\n", b"\r\n")
    reply = read({at: stream[at : at + 1] for at in range(len(stream))})
    assert (reply.text, reply.finish_reason, len(reply.arrivals)) == ("é\u2028", "stop", 1)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (b"", "ended early"),
        (event({"error": {"message": "Oh", "code": "gone"}}) + DONE, "error in stream gone"),
        (event({"object": "error", "message": "Oh", "code": 500}), "error in stream"),
        (b'error: {"message": "Oh"}\n\n' + DONE, "error in stream"),
        (chunk("abort") + DONE, "error in stream"),
        (b"data: {oh\n\n", "bad stream"),
        (event({"choices": [{"delta": {"content": 5}}]}), "bad stream"),
        (event([1]), "bad stream"),
    ],
)
def test_an_answer_that_goes_wrong_midway_is_a_failure(last, cause):
    with pytest.raises(Failure) as failure:
        read({1: chunk(content="A"), 2: last})
    assert failure.value.cause == cause


def test_figures_leave_out_failures_but_the_duration_does_not():
    def completed(kind, began_at, *moments):
        arrivals = [ChunkArrival(at, 1) for at in moments]
        reply = Reply(began_at, moments[-1], arrivals, prompt_tokens=10, timings={"queue_s": 2})
        return RequestRecord(kind, began_at, reply.ended_at, reply)

    records = [
        RequestRecord("text", 102, 120, Failure("timeout", "Slow.")),
        completed("text", 100, 101, 102, 103),
        completed("text", 101, 104, 106, 112),
        completed("image", 102, 110, 111),
    ]
    target = Target(
        address="", protocol="grpc", model="", is_tandem=True, ignores_eos=True, prepare=None
    )
    options = Options(**dict.fromkeys(Options.__slots__))
    results = results_of(records, target, workload(), options, [50, 75])

    assert (results["duration_s"], results["completed"], results["failed"]) == (20, 3, 1)
    assert results["per_second"] == {"requests": 0.15, "prompt_tokens": 1.5, "output_tokens": 0.4}
    times, of_text = results["times"], results["times_by_kind"]["text"]
    assert times["ttft_s"] == {"count": 3, "mean": 4, "p50": 3, "p75": 5.5, "max": 8}
    assert times["itl_s"] == {"count": 5, "mean": 2.2, "p50": 1, "p75": 2, "max": 6}
    assert (of_text["tpot_s"]["mean"], of_text["e2el_s"]["mean"]) == (2.5, 7)
    assert of_text["stages"]["queue_s"]["mean"] == 2


@pytest.mark.parametrize(("due_times_s", "totals"), [([0, 0, 0], [5, 10, 15]), (None, [5, 5, 5])])
def test_a_wait_for_a_slot_counts_only_if_the_request_was_due(monkeypatch, due_times_s, totals):
    clock = SimpleNamespace(now=1, perf_counter=lambda: clock.now)
    monkeypatch.setattr(load, "time", clock)

    async def send():
        sent_at = clock.now
        await asyncio.sleep(0)
        clock.now += 5
        return Reply(sent_at, clock.now)

    one_at_a_time = LoadGenerator(1)
    asyncio.run(one_at_a_time.run([("text", send)] * 3, due_times_s))
    assert [record.total_s for record in one_at_a_time.records] == totals
    assert one_at_a_time.delayed_requests == (2 if due_times_s else 0)


def test_arrivals_are_poisson_at_the_rate():
    due = workload(num_prompts=20_001, request_rate=50).due_times_s()
    gaps = [later - earlier for earlier, later in pairwise(due)]
    assert due[-1] == pytest.approx(400, rel=0.03)
    assert sum(gap > 1 / 50 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.015)


def test_a_seed_repeats_a_load_in_which_nothing_is_repeated():
    def contents(requests):
        return [part for r in requests for part in (r.text, *(item.content for item in r.items))]

    mixed = {"mix": {"text": 1, "image": 2, "video": 1}, "num_prompts": 7}
    assert workload(**mixed).counts() == {"text": 2, "image": 3, "video": 2}
    first = contents(workload(**mixed).requests())
    assert first == contents(workload(**mixed).requests())
    others = contents(workload(**mixed).warm_ups()) + contents(workload(**mixed, seed=2).requests())
    assert len(first) == 15 and len({*first, *others}) == len(first) + len(others)
