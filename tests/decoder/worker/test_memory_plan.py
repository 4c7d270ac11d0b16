import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tandem.launcher.placement import Machine, place
from tandem_compute.ranks import Ranks
from tandem_core.contract import BLOCK_TOKENS, GB
from tandem_core.errors import StartupError
from tandem_decoder.model.families import architecture_of
from tandem_decoder.worker.loading import GPU_MARGIN_BYTES, memory_needs_of
from tandem_decoder.worker.memory_plan import MemoryNeeds
from tests.support.models.shapes import internvl_awq
from tests.support.patience import eventually
from tests.support.tiers.cluster import Reply
from tests.support.tiers.cues import holding
from tests.support.tiers.ports import free_ports

QWEN3_VL_4B = MemoryNeeds(8 * GB, token_bytes=147_456, max_model_len=262_144, is_cache_int8=False)


def test_the_plan_in_words():
    assert replace(QWEN3_VL_4B, max_model_len=8192).describe(1600) == (
        "8.00 GB of weights and a KV cache of 3.77 GB. That holds 25,600 tokens, or 3 requests at "
        "the full context of 8,192"
    )


def test_a_cpus_cache_is_two_gigabytes_or_one_context_if_the_machine_has_room():
    assert replace(QWEN3_VL_4B, max_model_len=100).blocks_on_cpu(64 * GB, None) == 847
    assert QWEN3_VL_4B.blocks_on_cpu(64 * GB, None) * BLOCK_TOKENS == 262_144


def test_with_little_memory_a_cpus_cache_is_a_third_of_what_is_left_or_one_context():
    needs = replace(QWEN3_VL_4B, max_model_len=4096)  # 0.6 GB.
    assert needs.blocks_on_cpu(11 * GB, None) == needs.blocks_on_cpu(11 * GB, 1)
    assert needs.blocks_on_cpu(9 * GB, None) * BLOCK_TOKENS == 4096
    with pytest.raises(StartupError, match="lower --max-model-len to 3376"):
        needs.blocks_on_cpu(int(8.5 * GB), None)


@pytest.mark.parametrize("plan", [MemoryNeeds.blocks_on_cpu, MemoryNeeds.blocks_on_gpu])
def test_a_fraction_is_of_what_the_weights_leave(plan):
    needs = replace(QWEN3_VL_4B, max_model_len=4096)
    assert plan(needs, 48 * GB, None, fraction=0.25) == plan(needs, 48 * GB, 10)
    with pytest.raises(StartupError, match="raise --kv-cache-fraction"):
        plan(needs, 48 * GB, None, fraction=0.01)


def test_a_gpus_cache_takes_what_is_left_unless_told():
    needs = replace(QWEN3_VL_4B, max_model_len=100)
    assert needs.blocks_on_gpu(10 * GB, None) == needs.blocks_on_gpu(70 * GB, 2) == 847
    with pytest.raises(StartupError, match=r"--kv-cache-gb is 3, but .* leave 2.00 GB"):
        needs.blocks_on_gpu(10 * GB, 3)


@pytest.mark.parametrize("plan", [MemoryNeeds.blocks_on_cpu, MemoryNeeds.blocks_on_gpu])
@pytest.mark.parametrize("kv_cache_gb", [None, 5])
def test_the_remedies_for_a_context_that_does_not_fit_work(plan, kv_cache_gb):
    with pytest.raises(StartupError, match=r"262,144 needs 38\.65 GB.*dtype int8") as refusal:
        plan(QWEN3_VL_4B, 20 * GB, kv_cache_gb)
    length = int(re.search(r"--max-model-len to (\d+)", str(refusal.value))[1])
    assert plan(replace(QWEN3_VL_4B, max_model_len=length), 20 * GB, kv_cache_gb) == length // 16
    if kv_cache_gb:
        larger = float(re.search(r"--kv-cache-gb to ([\d.]+)", str(refusal.value))[1])
        assert plan(QWEN3_VL_4B, 64 * GB, larger) * BLOCK_TOKENS >= 262_144


@pytest.mark.parametrize("plan", [MemoryNeeds.blocks_on_cpu, MemoryNeeds.blocks_on_gpu])
@pytest.mark.parametrize("kv_cache_gb", [None, 5])
def test_the_models_own_context_is_cut_to_the_longest_that_fits(plan, kv_cache_gb):
    own = replace(QWEN3_VL_4B, may_shorten=True)
    length = own.fitted_to(plan(own, 20 * GB, kv_cache_gb)).max_model_len
    assert plan(replace(QWEN3_VL_4B, max_model_len=length), 20 * GB, kv_cache_gb) == length // 16
    with pytest.raises(StartupError, match="To fit"):
        plan(replace(QWEN3_VL_4B, max_model_len=length + 1), 20 * GB, kv_cache_gb)
    assert own.fitted_to(plan(own, 64 * GB, None)) == own
    with pytest.raises(StartupError, match="holds 0 tokens"):
        plan(own, 8 * GB + 1, None)


def test_a_pool_serves_the_shortest_context_that_its_decoders_found(tiers, tiny, encoder):
    decoders = [
        tiers.start("decoder", tiny, encoder=encoder.address, kv_cache_gb=size)
        for size in (0.0001, 0.0002)
    ]
    server = tiers.before(tiny, encoder, decoders)
    assert [decoder.state().max_model_len for decoder in decoders] == [384, 768]
    assert "The context is 384 tokens, the longest that fits" in decoders[0].log.read_text()
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 384
    question = {"role": "user", "content": "Go on."}
    assert server.ask(question, max_tokens=None)["usage"]["total_tokens"] == 384
    assert "the context holds 384" in server.refusal(question, max_tokens=384)["message"]


@pytest.mark.parametrize("max_tokens", [60, 500])
def test_an_answer_moves_to_a_decoder_with_a_shorter_context_if_it_fits(
    tiers, tiny, encoder, max_tokens
):
    decoder = tiers.start("decoder", tiny, encoder=encoder.address, kv_cache_gb=0.0002)
    [port], question = free_ports(1), {"role": "user", "content": "Go on."}
    decoders = f"{decoder.address},127.0.0.1:{port}"
    server = tiers.gateway(tiers.before(tiny, encoder, [decoder]), decoder=decoders)
    expected = server.ask(question, max_tokens=60).tokens
    with ThreadPoolExecutor(1) as thread:
        with holding() as held:
            answer = thread.submit(server.post, question, max_tokens=max_tokens, cache_salt=held)
            eventually(lambda: decoder.state().used_blocks)
            tiers.start("decoder", tiny, encoder=encoder.address, kv_cache_gb=0.0001, port=port)
            eventually(lambda: server.http.get("/ready").json().get("decoders") == 2)
            decoder.process.kill()
        response = answer.result()
    if max_tokens == 60:
        assert Reply(response.raise_for_status().json()).tokens == expected
    else:
        assert response.status_code == 503 and "shorter context" in response.text


def test_the_context_that_is_advised_before_loading_still_fits_beside_a_step():
    with pytest.raises(StartupError) as refusal:
        QWEN3_VL_4B.blocks_on_gpu(20 * GB, None, uncertain=2 * GB)
    length = int(re.search(r"--max-model-len to (\d+)", str(refusal.value))[1])
    assert replace(QWEN3_VL_4B, max_model_len=length).blocks_on_gpu(18 * GB, None) == length // 16


def test_the_plan_counts_weights_as_torchs_ops_keep_them(tmp_path):
    shape = {"layers": 2, "width": 1024, "mlp_width": 512, "heads": 8, "vocabulary": 100}
    weights = internvl_awq(tmp_path, "llama", **shape)
    needs = memory_needs_of(
        architecture_of(weights), weights, Ranks(), None, "auto", in_float32=True
    )
    assert needs.weight_bytes == 4 * 1024 * (2 * (4 * 1024 + 3 * 512 + 2) + 2 * 100 + 1)


@pytest.mark.parametrize("plan", [MemoryNeeds.blocks_on_cpu, MemoryNeeds.blocks_on_gpu])
def test_weights_that_do_not_fit(plan):
    with pytest.raises(StartupError, match=r"take 8\.00 GB, and there is room for 7\.00 GB"):
        plan(QWEN3_VL_4B, 7 * GB, None)


def test_internvl_chat_v1_5_awq_fits_four_16_gb_cards_and_not_one(tmp_path):
    shape = {"layers": 48, "width": 6144, "mlp_width": 16_384, "heads": 48, "vocabulary": 92_553}
    weights = internvl_awq(tmp_path, "internlm2", **shape)
    card, largest_step = int(15.6 * GB), 1 * GB  # A "16 GB" T4 reports 15.6 GB.

    def contexts(cards):
        machine = Machine([card] * cards, "float16", tower_bytes=int(11.4 * GB))
        placed = place(machine, {"tensor_parallel_size": cards})
        assert placed["encoder"][0]["device"] == placed["decoder"][0]["device"]
        room = int(placed["decoder"][0]["gpu_memory_utilization"] * card)
        for rank in range(cards):
            needs = memory_needs_of(
                architecture_of(weights), weights, Ranks(rank, cards), 8192, "auto"
            )
            blocks = needs.blocks_on_gpu(room - GPU_MARGIN_BYTES - largest_step, None)
            yield blocks * BLOCK_TOKENS // 8192

    assert list(contexts(4)) == [9] * 4
    with pytest.raises(StartupError, match="--tensor-parallel-size"):
        list(contexts(1))


def test_states_and_the_kv_cache_share_what_the_weights_leave():
    """These are the sizes of Qwen3.5-27B, on a GPU of 80 GB."""
    needs = MemoryNeeds(54 * GB, 65_536, 262_144, False, may_shorten=True, slot_bytes=158_000_000)

    def planned(needs, state_cache_gb=None, available=72 * GB):
        needs = needs.with_state_cache(available, 256, state_cache_gb, None, is_gpu=True)
        return needs.state_slots, needs.blocks_on_gpu(available, None) * 16

    assert planned(needs) == (37, 185_440)
    assert planned(needs, 1) == (6, 260_192)
    slots, tokens = planned(replace(needs, may_shorten=False))
    assert slots == 5 and tokens >= 262_144
    with pytest.raises(StartupError, match=r"Raise --state-cache-gb to 0\.638"):
        planned(needs, 0.5)
    with pytest.raises(StartupError, match="Lower --state-cache-gb"):
        planned(needs, 20)
    with pytest.raises(StartupError, match=r"state cache takes 0\.63 GB.*--tensor-parallel-size"):
        planned(needs, available=54 * GB + GB // 2)
