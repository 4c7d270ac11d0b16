"""Overlapped steps, which only a GPU uses, with a real model and the CPU's sampler."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tandem_compute import cpu, devices
from tandem_compute.ranks import Ranks
from tandem_core.runtime.fairness import NOBODY, Owner
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.engine import engine as engine_module
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import Output, RequestInputs, RequestState
from tandem_decoder.engine.stages import Stages
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.sampling.cpu import sample_all
from tandem_decoder.sampling.draws import Sampled
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tests.support.models.random_decoders import TINY, TINY_HYBRID, RandomWeights

BLOCKS = 9


@pytest.fixture(scope="module", params=[replace(TINY, layers=2), TINY_HYBRID], ids=["kv", "states"])
def model(request):
    torch.manual_seed(0)
    ops = cpu.choose_ops("auto", 1, "float32")
    made = Transformer(request.param, RandomWeights(torch.float32, "cpu"), ops, Ranks())
    made.allocate_cache(BLOCKS, torch.float32, state_slots=6 if made.arch.delta else 0)
    return made


class Driver(Engine):
    """The test runs each step. `events` has the order of launches and waits."""

    def __init__(self, model, *, overlap):
        scheduler = Scheduler(BlockPool(BLOCKS), 24, 4, state_slots=model.state_slots)
        super().__init__(model, scheduler, stream_interval=4)
        self._can_overlap, self._sampler, self.events = overlap, self._sample_lazily, []

    def _sample_lazily(self, logits, draws):
        assert all(min(draw.sequence.token_ids) >= 0 for draw in draws)
        outcomes = sample_all(logits, draws).wait()

        def wait():
            self.events.append("wait")
            return outcomes

        return Sampled(wait, torch.tensor([getattr(each, "token_id", -1) for each in outcomes]))

    def _run(self, chunks, **options):
        self.events.append(f"launch {len(chunks)}")
        super()._run(chunks, **options)

    def finish(self, requests):
        while self._has_work or self._outbox:
            self.step(requests)

    def step(self, requests):
        self._step()
        for request in requests:  # This is the event loop's part.
            while not request.handles_to_fetch.empty():
                if handles := request.handles_to_fetch.get_nowait():
                    rows = torch.arange(20.0 * TINY.width).sin().view(20, 1, TINY.width)
                    request.embeddings.update(dict.fromkeys(handles, rows))
                    self.events.append("fetch again" if request.sequence.was_preempted else "fetch")
                    self._add(request)


class NeverTheSameParity:
    """A grammar whose mask depends on the last token."""

    last = 0

    def allowed(self):
        return np.arange(TINY.vocabulary) % 2 != self.last % 2

    def advance(self, token_ids):
        [self.last] = token_ids


def request_of(*segments, owner=NOBODY, **sampling):
    prompt = Prompt.of(segments or [PromptSegment(tokens={"token_ids": [1, 2, 3]})])
    inputs = RequestInputs(prompt, {}, b"", Sampling(temperature=1, **sampling), owner=owner)
    return RequestState(inputs, Stages(TraceSpan.of_caller(None)))


def random_request(seed):
    rng = random.Random(seed)
    pieces = [PromptSegment(tokens={"token_ids": [token] * 9}) for token in (1, 2)]
    pieces.append(PromptSegment(span={"handle": b"cat", "shape": {"rows": 20}, "advance": 20}))
    pieces[0].prefix_ends.append(5)
    pieces[2].prefix_ends.append(20)
    request = request_of(
        *rng.choices(pieces, k=rng.randint(1, 3)),
        owner=Owner(rng.choice([b"a", b"a", b"b"]), rng.choice("112")),
        seed=seed,
        max_tokens=rng.randint(1, 50),
        stop_token_ids=rng.choice([[], [3]]),
        repetition_penalty=rng.choice([1, 1.3]),
        top_logprobs=1,
    )
    if rng.random() < 0.3:
        request.grammar = NeverTheSameParity()
    return request


def outputs_of(request):
    return [request.outputs.get_nowait() for _ in range(request.outputs.qsize())]


def alone(model, request):
    engine = Driver(model, overlap=False)
    engine._add(request)
    engine.finish([request])
    return outputs_of(request)


def test_a_step_is_launched_before_the_previous_one_is_read(model):
    engine, request = Driver(model, overlap=True), request_of(max_tokens=3)
    engine._add(request)
    engine.finish([request])
    assert engine.events == ["launch 1", "launch 1", "wait", "launch 1", "wait", "wait"]
    assert len(outputs_of(request)) == engine.generated_tokens == 3


def test_a_long_prefill_is_never_more_than_one_step_ahead_of_the_gpu(model, monkeypatch):
    engine = Driver(model, overlap=True)
    monkeypatch.setattr(devices, "record_event", lambda _: lambda: engine.events.append("wait"))
    request = request_of(PromptSegment(tokens={"token_ids": [1] * 90}), max_tokens=1)
    engine._add(request)
    engine.finish([request])
    assert engine.events == ["launch 1", *["launch 1", "wait"] * 3, "wait"]


def test_a_request_that_runs_alone_is_read_before_its_next_step(model):
    engine, request = Driver(model, overlap=True), request_of(max_tokens=4)
    engine.scheduler.run_alone(request.sequence, 2, lambda: None)
    engine._add(request)
    engine.finish([request])
    assert engine.events[:6] == ["launch 1", "wait", "launch 1", "wait", "launch 1", "launch 1"]
    assert [output.is_alone for output in outputs_of(request)] == [True, False, False, False]


def test_answers_are_the_same_through_stops_preemptions_cancels_and_failed_steps(
    model, monkeypatch
):
    expected = [alone(model, random_request(seed)) for seed in range(120)]
    rng, seen, run_step = random.Random(0), Counter(), engine_module.run_step

    def run_or_fail(model, chunks, *arguments):
        logits = run_step(model, chunks, *arguments)  # A failed step may have changed states.
        if len(chunks) > 1 and rng.random() < 0.03:
            seen["failed steps"] += 1
            raise MemoryError
        return logits

    monkeypatch.setattr(engine_module, "run_step", run_or_fail)
    engine, requests, cancelled = Driver(model, overlap=True), [], set()
    while len(requests) < len(expected):
        if len(engine._requests) < 6:
            requests.append(random_request(len(requests)))
            engine._add(requests[-1])
        engine.step([request for request in requests if request not in cancelled])
        if rng.random() < 0.02 and engine.scheduler.running:
            cancelled.add(victim := engine._requests[rng.choice(engine.scheduler.running)])
            engine._remove(victim)
        if engine._in_flight:
            seen["wasted rows"] += sum(chunk.is_stale for chunk in engine._in_flight.chunks)
    engine.finish([request for request in requests if request not in cancelled])

    for request, wanted in zip(requests, expected, strict=True):
        outputs = outputs_of(request)
        assert outputs == (wanted[: len(outputs)] if request in cancelled else wanted)
        assert not request.embeddings
    assert not engine.scheduler.pool.ref_counts and not engine.scheduler.caches.states.ref_counts
    assert any(request.num_cached_tokens for request in requests)
    assert seen["failed steps"] and seen["wasted rows"] and cancelled
    assert "fetch again" in engine.events


def test_a_request_that_fails_every_step_from_its_fifth_token_fails_alone(model, monkeypatch):
    good, bad, run_step = request_of(max_tokens=9), request_of(max_tokens=9), engine_module.run_step
    expected = alone(model, request_of(max_tokens=9))

    def run_or_fail(model, chunks, *arguments):
        logits = run_step(model, chunks, *arguments)
        if any(chunk.sequence is bad.sequence and chunk.end >= 7 for chunk in chunks):
            raise MemoryError
        return logits

    monkeypatch.setattr(engine_module, "run_step", run_or_fail)
    engine = Driver(model, overlap=True)
    engine._add(good)
    engine._add(bad)
    engine.finish([good, bad])
    *tokens, error = outputs_of(bad)
    assert tokens == expected[:4] and not isinstance(error, Output)
    assert outputs_of(good) == expected


def test_logits_that_are_not_finite_fail_one_request_and_leave_the_prefix_cache(model):
    engine, good = Driver(model, overlap=True), request_of(max_tokens=9)
    span = PromptSegment(span={"handle": b"bad", "shape": {"rows": 20}, "advance": 20})
    bad = request_of(span, max_tokens=9)
    bad.embeddings[b"bad"] = torch.full((20, 1, TINY.width), torch.nan)
    engine._add(good)
    engine._add(bad)
    engine.finish([good, bad])
    [error] = outputs_of(bad)
    assert not isinstance(error, Output) and "NaN" in str(error)
    assert not engine.scheduler.pool.cached_blocks
    assert not engine.scheduler.caches.states.longest_prefix([bad.sequence.prefix_hash(19)])
    assert outputs_of(good) == alone(model, request_of(max_tokens=9))
