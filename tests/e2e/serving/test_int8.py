"""--quantization int8, through all three tiers."""

import logging

import pytest
import torch

from tandem_compute import cpu, devices
from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_compute.native.panels import Precision
from tandem_compute.ranks import Ranks
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tandem_decoder.model.families import architecture_of
from tandem_decoder.worker.loading import memory_needs_of
from tandem_encoder.tower import loading
from tests.e2e.serving.checks import SCORED, check_invariance, top_logprobs
from tests.support.messages import image, scene, user
from tests.support.models.reference import Reference
from tests.support.tiers.cluster import Tiers, eventually

INT8 = {"quantization": "int8"}
MESSAGE = user(image(scene(4), max_dynamic_patch=4), "What is this?")


@pytest.fixture(scope="module")
def own_tiers(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="module")
def narrow(own_tiers, tiny):
    return own_tiers.server(tiny, own_tiers.start("encoder", tiny, **INT8), **INT8)


def test_it_is_another_model_to_caches_and_to_other_tiers(narrow, server):
    ours, usual = (each.ask(MESSAGE, max_tokens=1, **SCORED) for each in (narrow, server))
    assert ours["system_fingerprint"] != usual["system_fingerprint"]
    assert top_logprobs(ours) != top_logprobs(usual)


def test_its_results_do_not_depend_on_the_batch(own_tiers, tiny, narrow):
    flags = {"max_model_len": 400, "kv_cache_gb": 0.00011, "max_num_batched_tokens": 7}
    check_invariance(narrow, own_tiers.server(tiny, narrow.tiers[1], **flags, **INT8), MESSAGE)


def test_the_memory_plan_counts_a_byte_a_weight(tiny):
    def weight_bytes(**settings):
        weights = Weights(Checkpoint(tiny), "bfloat16", **settings)
        return memory_needs_of(
            architecture_of(weights), weights, Ranks(0, 1), None, "auto"
        ).weight_bytes

    stored = Weights(Checkpoint(tiny), "bfloat16").stored
    layers = [n for n in stored if n == "lm_head.weight" or ("text_model" in n and "_proj." in n)]
    saved = sum(torch.Size(stored[name].shape).numel() for name in layers)
    assert weight_bytes() - weight_bytes(**INT8) == saved > 0


@pytest.mark.parametrize(
    ("kernels", "flags", "said"),
    [
        ("avx2", {}, "no faster: that needs a CPU with AVX-512 VNNI"),
        ("avx512_vnni", {"amx_bf16": True}, "may be slower"),
        ("avx512_vnni", {}, None),
    ],
)
def test_it_says_where_the_tower_gains_nothing(monkeypatch, caplog, kernels, flags, said):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    with caplog.at_level(logging.WARNING):
        loading._warn_if_int8_is_not_faster(kernels)
    assert said in caplog.text if said else not caplog.text


def test_the_encoder_says_so_as_it_starts(own_tiers, tiny):
    encoder = own_tiers.start("encoder", tiny, kernels="portable", **INT8)
    eventually(lambda: "Ready" in encoder.log.read_text())
    assert "less exact, but no faster" in encoder.log.read_text()


def test_where_it_cannot_apply_it_is_refused_not_ignored(monkeypatch):
    with pytest.raises(StartupError, match="does not go with --dtype float32"):
        Hardware.choose("cpu", "float32", "int8")
    with pytest.raises(StartupError, match=r"needs C kernels.*portable"):
        cpu.choose_ops("torch", 1, quantized=Precision.INT8)
    monkeypatch.setattr(devices, "_has_usable_gpu", lambda: True)
    with pytest.raises(StartupError, match=r"CPUs alone\. Add --device cpu"):
        Hardware.choose("auto", "auto", "int8")


@pytest.mark.slow
@pytest.mark.real_model
def test_nine_in_ten_of_the_real_models_choices_are_float32s(own_tiers):
    model = Checkpoint.find(DEFAULT_MODEL).folder
    server = own_tiers.server(model, own_tiers.start("encoder", model, **INT8), **INT8)
    reference, agreed, total = Reference(model), 0, 0
    for seed in range(3):
        message = user(image(scene(seed), detail="low"), "Describe this image in great detail.")
        tokens = server.ask(message, max_tokens=100).tokens
        truth = reference.teacher_forced(reference.inputs_for([message]), tokens)
        agreed, total = agreed + sum(map(int.__eq__, tokens, truth)), total + len(tokens)
    print(f"In int8, {agreed} of {total} tokens are float32's choice.")
    assert agreed >= 0.9 * total
