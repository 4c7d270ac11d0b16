"""Tiny models through the Triton ops, and CUDA graphs if there is a GPU, against torch's ops."""

import pytest
import torch
from torch.testing import assert_close

from tandem_compute.gpu.graphs import GraphRunner
from tandem_compute.ops import Extent
from tandem_compute.reference import ReferenceOps
from tandem_core.model.state_slots import NO_STATE, StateSlots
from tandem_decoder.worker.runner import execute
from tests.gpu.decoding import decode, decode_as_rank, load, sequences, step
from tests.support.models import tiny as tiny_checkpoints
from tests.support.models.awq import quantise
from tests.support.models.random_decoders import plan_of

pytestmark = pytest.mark.slow

# Smaller than usual, for the interpreter's sake.
HYBRID = {"num_hidden_layers": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "dense": ("qwen3_vl", {"num_hidden_layers": 3, "num_attention_heads": 4}),
    "experts": ("glm4v_moe", {"num_hidden_layers": 2, "moe_intermediate_size": 24}),
    "awq": ("qwen2_5_vl", {"num_hidden_layers": 1}),
    "states": ("qwen3_5", HYBRID),
    # Only for float32. In 16 bits, rounding changes one of its choices of an expert.
    "states and experts": (
        "qwen3_5_moe",
        HYBRID | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 32},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    written = {
        kind: tiny_checkpoints.write(
            family, tmp_path_factory.mktemp(kind), intermediate_size=32, **settings
        )
        for kind, (family, settings) in FAMILIES.items()
    }
    return written | {"awq": quantise(written["awq"], tmp_path_factory.mktemp("packed"))}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_model_decodes_to_the_same_tokens(make_ops, folders, kind):
    expected_tokens, expected_logits = decode(load(folders[kind], ReferenceOps()))
    tokens, logits = decode(load(folders[kind], make_ops(torch.float32)))
    assert len(set(expected_tokens)) > 3
    assert tokens == expected_tokens
    assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)


def test_a_model_with_deeper_planes_gives_the_same_bits_from_graphs(make_ops, folders, monkeypatch):
    ops = make_ops(torch.float16, deterministic=True)
    if ops.device.type == "cpu":

        def simulated(forward, planes):
            return GraphRunner(forward, lambda step: step, planes, prefers_flash=False)

        monkeypatch.setattr(ops, "compile", simulated)
    _, replayed = decode(load(folders["dense"], ops, "float16"))
    monkeypatch.setattr(ops, "compile", lambda forward, _: forward)
    assert torch.equal(replayed, decode(load(folders["dense"], ops, "float16"))[1])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("experts", "bfloat16"), ("awq", "float16"), ("states", "bfloat16")]
)
def test_a_model_in_16_bits_stays_within_a_few_roundings(make_ops, folders, kind, dtype):
    tokens, expected = decode(load(folders[kind], ReferenceOps(), dtype))
    _, logits = decode(load(folders[kind], make_ops(getattr(torch, dtype)), dtype), tokens)
    assert (logits - expected).norm() < 4 * torch.finfo(getattr(torch, dtype)).eps * expected.norm()


def test_deterministic_logits_are_the_same_decoded_alone_and_recomputed_in_a_batch(
    make_ops, folders
):
    model = load(folders["experts"], make_ops(torch.float16, deterministic=True), "float16")
    alone, batch = sequences()[0], sequences()
    step(model, [alone])
    for sequence in (alone, batch[0]):
        sequence.token_ids.append(40)
    decoded = step(model, [alone]).clone()
    assert torch.equal(step(model, batch[::-1])[-1:], decoded)


def test_a_state_saved_inside_a_block_gives_the_same_logits(make_ops, folders):
    model = load(folders["states"], make_ops(torch.float16, deterministic=True), "float16")

    def last_logits(start, blocks, state):
        plan = plan_of([Extent(0, 7, [0])])
        plan.token_ids, plan.positions = plan.token_ids[start:], plan.positions[start:]
        plan.lengths, plan.last_rows = plan.lengths[start:], plan.last_rows - start
        plan.extents = [Extent(start, 7, blocks, state)]
        return execute(model, plan, []).clone()

    whole = last_logits(0, [0], StateSlots(NO_STATE, 0, saves=[(5, 3)]))
    assert torch.equal(last_logits(5, [1], StateSlots(3, 1)), whole)


@pytest.mark.parametrize("kind", ["experts", "states"])
def test_two_ranks_match_one_in_float32_and_with_16_bit_all_reduces(
    device, folders, tmp_path, kind
):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    folder = folders[kind]
    answers, expected_in_16_bits = decode(load(folder, ReferenceOps(), "float16"))
    arguments = folder, device.type, tmp_path, {"float32": None, "float16": answers}
    torch.multiprocessing.spawn(decode_as_rank, arguments, nprocs=2)
    tokens, logits = torch.load(tmp_path / "float32.pt")
    expected_tokens, expected_logits = decode(load(folder, ReferenceOps()))
    assert tokens == expected_tokens
    assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)
    error = torch.load(tmp_path / "float16.pt")[1] - expected_in_16_bits
    assert error.norm() < 4 * torch.finfo(torch.float16).eps * expected_in_16_bits.norm()
