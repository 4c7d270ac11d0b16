"""One decoder on several processes, over gloo."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tests.e2e.serving.checks import SCORED, check_invariance, top_logprobs
from tests.support.messages import clip, image, scene, user, video
from tests.support.models import tiny as tiny_families
from tests.support.models.awq import quantise
from tests.support.patience import OUTLASTS_A_STALL_S
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, Tiers, eventually, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.ports import free_ports

slow = pytest.mark.slow
MESSAGES = [user("Tell a story."), user(image(scene(1)), video(clip(), num_frames=3), "What?")]


@pytest.fixture
def own_tiers(tmp_path):
    with Tiers(tmp_path) as started:
        yield started


def check_splits(tiers, model, sizes, messages=MESSAGES, within=1e-4, is_forked=True):
    encoder = tiers.start("encoder", model, dtype="float32")
    flags = {"dtype": "float32", "max_num_batched_tokens": 37}
    whole = tiers.server(model, encoder, **flags)
    for size in sizes:
        split = tiers.server(model, encoder, tp=size, is_forked=is_forked, **flags)
        assert len(ranks_of(split.tiers[2])) == size
        for message in messages:
            expected, reply = (server.ask(message, **SCORED) for server in (whole, split))
            assert reply.tokens == expected.tokens
            assert top_logprobs(reply) == pytest.approx(top_logprobs(expected), abs=within)
        ranks = ranks_of(split.tiers[2])
        split.tiers[2].stop()
        assert split.tiers[2].process.poll() == 0
        assert "all ranks stop" not in split.tiers[2].log.read_text()
        eventually(lambda: have_ended(ranks))  # noqa: B023


def ranks_of(decoder):
    first = psutil.Process(decoder.process.pid)
    return [first, *first.children()]


def have_ended(ranks):
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            if rank.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_a_decoder_starts_its_other_rank_and_matches_the_whole(own_tiers, tmp_path):
    """The other tests fork their ranks, which is quicker."""
    model = tiny_families.write("qwen3_vl", tmp_path / "model")
    check_splits(own_tiers, model, [2], is_forked=False)


@slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2_vl", [2, 4]),
        ("glm4v", [2, 4]),
        ("glm4v_moe", [2, 4]),
        ("internlm2", [3]),
        ("qwen3_vl_moe", [2]),
        ("qwen3_5_moe", [3]),
    ],
)
def test_a_split_model_matches_the_whole(own_tiers, tmp_path, family, sizes):
    check_splits(own_tiers, tiny_families.write(family, tmp_path / "model"), sizes)


@slow
def test_awq_with_an_odd_number_of_groups_matches_the_whole(own_tiers, tmp_path):
    original = tiny_families.write("qwen2_vl", tmp_path / "model", intermediate_size=7 * 32)
    # Sums in another order can round an input of the 4-bit kernel to the next 16-bit integer.
    check_splits(own_tiers, quantise(original, tmp_path / "awq"), [2, 4], within=2e-3)


@slow
@pytest.mark.real_model
def test_the_real_model_split_three_ways_matches_the_whole(own_tiers):
    messages = [user("Explain the tides."), user(image(scene(2), detail="low"), "Describe this.")]
    check_splits(own_tiers, Checkpoint.find(DEFAULT_MODEL).folder, [3], messages, within=1e-3)


@slow
def test_four_ranks_give_the_same_bits_alone_and_under_load(own_tiers, tiny):
    encoder, flags = own_tiers.start("encoder", tiny), {"tp": 4, "deterministic": True}
    large_cache = own_tiers.server(tiny, encoder, **flags)
    small_cache = own_tiers.server(
        tiny, encoder, max_model_len=192, kv_cache_gb=0.000027, max_num_batched_tokens=7, **flags
    )
    message = user(image(scene(4), max_dynamic_patch=4), "What is this?")
    check_invariance(large_cache, small_cache, message, temperature=0.9, seed=7)


@slow
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_a_rank_mid_answer_ends_its_group_and_the_answer_goes_on(
    own_tiers, tiny, encoder, rank, stop_signal
):
    limit = {"replica_timeout": OUTLASTS_A_STALL_S} if stop_signal == signal.SIGSTOP else {}
    flags = {"encoder": encoder.address, **limit}
    decoders = [own_tiers.start("decoder", tiny, tp=2, **flags) for _ in range(2)]
    server = own_tiers.before(tiny, encoder, decoders, **limit)
    expected = server.ask(user("Hi"), max_tokens=60).tokens
    with ExitStack() as stack:
        with holding() as held:
            chunks = stack.enter_context(server.stream(user("Hi"), max_tokens=60, cache_salt=held))
            tokens = streamed_tokens([next(chunks), next(chunks)])
            [busy] = [decoder for decoder in decoders if decoder.state().open_requests]
            ranks = ranks_of(busy)
            ranks[rank].send_signal(stop_signal)
        tokens += streamed_tokens(chunks)
    assert tokens == expected
    if (rank, stop_signal) == (0, signal.SIGSTOP):
        eventually(lambda: have_ended(ranks[1:]))
        ranks[0].resume()
    eventually(lambda: have_ended(ranks))


@slow
def test_an_idle_group_ends_with_a_frozen_rank_and_callers_are_told(own_tiers, tiny, encoder):
    timeouts = {"gateway_flags": {"replica_wait": 1}, "replica_timeout": OUTLASTS_A_STALL_S}
    server = own_tiers.server(tiny, encoder, tp=2, **timeouts)
    ranks = ranks_of(server.tiers[2])
    ranks[1].suspend()
    eventually(lambda: have_ended(ranks))
    assert f"A rank was silent for {OUTLASTS_A_STALL_S} s" in server.tiers[2].log.read_text()
    assert "decoder" in server.refusal(user("Hi"), status=503)["message"]


@slow
def test_torchrun_starts_the_ranks_and_stops_them_in_order(own_tiers, tiny, encoder, server):
    port, meeting_port = free_ports(2)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={meeting_port}", "-m", "tandem"]
    command += ["decoder", tiny, f"--port={port}", f"--encoder={encoder.address}"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as torchrun,
        ThreadPoolExecutor(1) as thread,
    ):
        log = thread.submit(torchrun.stderr.read)
        try:
            split = own_tiers.gateway(server, decoder=f"127.0.0.1:{port}")
            assert split.ask(MESSAGES[1], max_tokens=8).tokens == server.ask(MESSAGES[1]).tokens[:8]
        finally:
            torchrun.terminate()
        said = log.result(PATIENCE_S)
    assert "Memory in each of 2 ranks" in said and "all ranks stop" not in said


@slow
def test_a_group_that_fails_to_start_does_not_wait_for_libraries_to_wind_down(tiny):
    # This never returns, like NCCL's destructor when a rank is missing.
    stuck = "import atexit, threading; atexit.register(threading.Event().wait)"
    command = [sys.executable, "-c", f"{stuck}; from tandem.__main__ import main; main()"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command += ["decoder", tiny, "--tp=2", f"--port={taken.getsockname()[1]}"]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert ended.returncode == 1 and "Error: Cannot listen" in ended.stderr


@slow
def test_a_split_that_cannot_work_is_refused_before_loading(tiny):
    refused = subprocess.run([*TANDEM, "decoder", tiny, "--tp=5"], capture_output=True, text=True)
    assert refused.returncode == 1 and "Loading" not in refused.stderr
    assert "These values of --tensor-parallel-size work: 1, 2, 3, 4." in refused.stderr
