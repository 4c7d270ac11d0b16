"""One trace a request, as a real OTLP receiver gets it."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider

import tandem
from tandem_encoder.tower import stage_timer
from tests.e2e.telemetry.callers import Caller, line_of, lines_of
from tests.support.media.drawing import encoded
from tests.support.messages import clip, image, scene, user, video
from tests.support.metrics import value_of
from tests.support.tiers.cluster import PATIENCE_S, eventually, over_http
from tests.support.tiers.cues import holding

QUESTION = user(video(clip(seed=900), num_frames=4), "What happens?")
ENDS = "gateway:chat", "decoder:decode", "encoder:encode"
EDGES = {
    ("None", "gateway:chat"),
    *(("gateway:chat", f"gateway:{name}") for name in ("receive", "prepare", "plan", "assemble")),
    ("gateway:chat", "gateway:generate"),
    ("gateway:plan", "encoder:upload"),
    ("gateway:plan", "encoder:layout"),
    *(("gateway:generate", f"decoder:{name}") for name in ("queue", "fetch", "prefill", "decode")),
    ("decoder:fetch", "encoder:encode"),
    ("encoder:encode", "encoder:media decode"),
    ("encoder:encode", "encoder:tower"),
}


def test_one_trace_holds_all_three_tiers_under_the_caller(traced, collector, caller, salt):
    reply = caller.post(traced, QUESTION, cache_salt=salt, temperature=0.5, seed=3).json()
    trace = collector.trace(caller.trace_id, *ENDS)

    assert trace.edges == EDGES
    assert (root := trace["gateway:chat"]).parent == caller.span_id
    assert not any(s.has_failed or "tandem.cancelled" in s.attributes for s in trace.spans)
    assert reply["id"] == root.attributes["gen_ai.response.id"]
    assert not {"gen_ai.request.top_p", "gen_ai.request.top_k"} & root.attributes.keys()
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": reply["model"],
        "gen_ai.request.max_tokens": 24,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.seed": 3,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 24,
    }.items() <= root.attributes.items()
    assert trace["decoder:prefill"].attributes == {
        "tandem.cached_tokens": 0,
        "tandem.computed_tokens": reply["usage"]["prompt_tokens"],
    }


@pytest.mark.parametrize(
    ("stage", "label"),
    [
        ("plan", "encoder:layout"),
        ("fetch", "encoder:tower"),
        ("prefill", "decoder:prefill"),
        ("decode", "decoder:decode"),
    ],
)
def test_a_hold_up_falls_in_its_own_stage_alone(
    fleet, traced, collector, caller, salt, stage, label
):
    fleet.faults.arm(stage)
    with ThreadPoolExecutor() as threads:
        threads.submit(caller.post, traced, QUESTION, cache_salt=salt, max_tokens=40)
        fleet.faults.wait_until_reached()
        time.sleep(0.02)
        held_at = time.time()
        time.sleep(0.02)
        fleet.faults.release()
    trace = collector.trace(caller.trace_id, *ENDS)

    leaves = [span for span in trace.spans if not trace.children_of(span)]
    assert [span.label for span in leaves if span.start < held_at < span.end] == [label]


def test_hits_in_both_caches_show(traced, collector, salt):
    Caller().post(traced, QUESTION, cache_salt=salt)
    (again := Caller()).post(traced, QUESTION, cache_salt=salt)
    (other := Caller()).post(traced, user("Now this.", *QUESTION["content"]), cache_salt=salt)

    trace = collector.trace(again.trace_id, "gateway:chat", "decoder:decode", "encoder:layout")
    cached = trace["gateway:chat"].attributes["gen_ai.usage.cache_read.input_tokens"]
    assert cached == trace["decoder:prefill"].attributes["tandem.cached_tokens"] > 0
    assert not trace.all("encoder:upload")
    trace = collector.trace(other.trace_id, *ENDS)
    counts = trace["encoder:encode"].attributes
    assert counts["tandem.cached_embeddings"] == counts["tandem.embeddings"] == 4
    assert not trace.all("encoder:tower")


def test_a_wait_behind_another_request_is_the_encoders_queue(
    fleet, traced, collector, caller, salt
):
    encoder, decoder = traced.tiers[1:]
    fleet.faults.arm("fetch")
    with ThreadPoolExecutor() as threads:
        threads.submit(traced.ask, QUESTION, cache_salt=salt)
        fleet.faults.wait_until_reached()
        decoding = {"name": "tandem_encoder_busy_seconds_total", "stage": "media_decode"}
        before = value_of(encoder, **decoding)
        threads.submit(caller.post, traced, QUESTION, cache_salt=salt + "2")
        eventually(lambda: value_of(encoder, **decoding) > before)
        assert value_of(encoder, "tandem_encoder_queued_tiles") == 8
        assert value_of(decoder, "tandem_decoder_queued_tokens") == 0, "it is not their backlog"
        time.sleep(0.03)
        held_at = time.time()
        time.sleep(0.03)
        fleet.faults.release()
    trace = collector.trace(caller.trace_id, *ENDS)

    # The queue's span may go on past a quick turn in the tower, as short gaps are joined.
    queue, tower = trace.all("encoder:queue")[0], trace.all("encoder:tower")[0]
    assert queue.start < held_at < min(queue.end, tower.start)
    assert value_of(encoder, "tandem_encoder_queued_tiles") == 0


@pytest.mark.parametrize("is_async", [False, True])
def test_the_python_client_continues_its_programs_trace(traced, collector, salt, is_async):
    address, question = traced.tiers[0].address, ("What is it?", encoded(scene(901), "PNG"))
    options = {"max_tokens": 2, "ignore_eos": True, "cache_salt": salt, "detail": "low"}

    async def ask():
        async with tandem.AsyncClient(address) as client:
            await client.ask(*question, **options)

    with TracerProvider().get_tracer("program").start_as_current_span("work") as own:
        if is_async:
            asyncio.run(ask())
        else:
            with tandem.Client(address) as client:
                client.ask(*question, **options)
    trace = collector.trace(f"{own.context.trace_id:032x}", *ENDS)

    assert trace.edges == EDGES
    assert trace["gateway:chat"].parent == f"{own.context.span_id:016x}"
    assert trace["gateway:chat"].attributes["tandem.protocol"] == "grpc"


@pytest.mark.parametrize("traceparent", ["", "00-nonsense", f"00-{'0' * 32}-{'0' * 16}-01"])
def test_without_a_usable_parent_a_trace_begins_at_the_gateway(
    traced, collector, caller, traceparent
):
    caller.headers = {"traceparent": traceparent}
    line = line_of(traced, id=caller.post(traced, user("Hi")).headers["x-request-id"])

    assert collector.trace(line["trace_id"], *ENDS[:2])["gateway:chat"].parent == ""


@pytest.mark.parametrize(
    "state", ["PRIVATE WORDS", ",".join(f"k{n}{'x' * 200}={'y' * 250}" for n in range(32))], ids=len
)
def test_a_bad_tracestate_harms_neither_the_request_nor_the_log(traced, collector, caller, state):
    caller.headers["tracestate"] = state

    assert caller.post(traced, user("Hi")).is_success
    collector.trace(caller.trace_id, *ENDS[:2])
    assert "PRIVATE" not in traced.tiers[0].log.read_text()


def test_a_caller_that_does_not_sample_gets_no_spans(traced, collector, caller):
    (unsampled := Caller(flags="00")).post(traced, user("Hi"))
    caller.post(traced, user("Hi"))

    collector.trace(caller.trace_id, *ENDS[:2])
    assert unsampled.line(traced)["outcome"] == "ok"
    assert not collector.trace(unsampled.trace_id).spans


@pytest.mark.slow
def test_preemption_shows_between_two_runs(traced, collector):
    callers = [Caller(), Caller()]
    with holding(until_there_are=2) as held, ThreadPoolExecutor() as threads:
        for at, each in enumerate(callers):
            threads.submit(each.post, traced, user(f"Story {at}"), max_tokens=250, cache_salt=held)
    traces = [collector.trace(each.trace_id, *ENDS[:2]) for each in callers]

    [trace] = [each for each in traces if each.all("decoder:preempted")]
    trace = collector.trace(trace.spans[0].trace_id, "decoder:decode", "decoder:decode")
    names = [span.name for span in trace.children_of(trace["gateway:generate"])]
    assert names == ["queue", "prefill", "decode", "preempted", "prefill", "decode"]
    assert value_of(traced.tiers[2], "tandem_decoder_preemptions_total") >= 1


def test_a_full_queue_shows_where_the_request_was_refused(fleet, traced, collector, caller, salt):
    decoder = traced.tiers[2]
    fleet.faults.arm("prefill")
    with ThreadPoolExecutor() as threads:
        threads.submit(traced.ask, user("Hi"), max_tokens=1)
        fleet.faults.wait_until_reached()
        for _ in range(3):
            threads.submit(traced.ask, user("Hi"), max_tokens=1)
        eventually(lambda: value_of(traced.tiers[0], "tandem_gateway_open_requests") == 4)
        eventually(lambda: value_of(decoder, "tandem_decoder_open_requests") == 4)
        assert value_of(decoder, "tandem_decoder_queued_tokens") > 0
        assert caller.post(traced, user("Hi")).status_code == 429
        fleet.faults.release()
    trace = collector.trace(caller.trace_id, "gateway:chat", "decoder:queue")

    failed = {span.label: span.attributes["error.type"] for span in trace.spans if span.has_failed}
    assert failed == dict.fromkeys(
        ["gateway:chat", "gateway:generate", "decoder:queue"], "overloaded"
    )
    assert caller.line(traced)["outcome"] == "overloaded"
    assert value_of(decoder, "tandem_decoder_errors_total", code="overloaded") >= 1


def test_hanging_up_marks_the_open_spans_as_cancelled(fleet, traced, collector, salt):
    before = len(lines_of(traced))
    fleet.faults.arm("fetch")
    with over_http(traced, QUESTION, cache_salt=salt):
        fleet.faults.wait_until_reached()
    [line] = eventually(lambda: [x for x in lines_of(traced)[before:] if x["outcome"] != "ok"])
    trace = collector.trace(line["trace_id"], "gateway:chat", "decoder:fetch", "encoder:encode")

    assert line["outcome"] == "cancelled"
    cancelled = {span.name for span in trace.spans if span.attributes.get("tandem.cancelled")}
    assert cancelled == {trace["gateway:chat"].name, "generate", "fetch", "encode"}
    assert not any(span.has_failed for span in trace.spans)


def test_callers_words_stay_out_of_spans_logs_and_metrics(fleet, traced, collector):
    secret, before = "Zq7private", len(lines_of(traced))
    with tandem.Client(traced.tiers[0].address, timeout=PATIENCE_S) as client:
        client.ask(secret, stop=[secret], cache_salt=secret, max_tokens=2)
        with pytest.raises(tandem.TandemError, match=secret):
            client.ask("Hi", tandem.Media(secret.encode() * 9, name=f"{secret}.png"))
    for fields in ({"model": secret}, {secret: 1}):
        assert secret in traced.post(user(image(scene())), **fields).text
    lines = eventually(lambda: len(found := lines_of(traced)[before:]) == 4 and found)
    for line in lines:
        collector.trace(line["trace_id"], "gateway:chat")
    collector.trace(line_of(traced, id=lines[1]["id"])["trace_id"], "encoder:layout")

    outcomes = [line["outcome"] for line in lines]
    assert outcomes == ["ok", "invalid_media", "model_not_found", "invalid_request"]
    assert secret.encode() not in collector.received
    assert not any(secret in tier.log.read_text() for tier in fleet.all)
    assert secret not in traced.http.get("/metrics").text


def test_a_thousand_turns_at_the_tower_are_a_few_spans_cut_at_the_widest_gaps():
    turns = [(at + 500 * (at >= 700), at + 500 * (at >= 700) + 0.5) for at in range(1000)]
    runs = stage_timer._split_at_widest_gaps(stage_timer._merge_overlapping([*turns, (0.1, 0.2)]))

    assert len(runs) == 12
    assert list(itertools.chain(*runs)) == turns
    assert turns[700] in [run[0] for run in runs]
