"""A merged adapter answers as PEFT does without merging. One that cannot be merged is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.verify import models
from tandem.verify.processors import Processor, Turn
from tandem_compute.loading.weights import Weights
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tests.compute.loading.test_checkpoints import start_decoder, start_encoder
from tests.support.messages import scene
from tests.support.models import adapters, awq, formats
from tests.support.models import tiny as families

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")

Q_PROJ = "base_model.model.model.text_model.layers.0.self_attn.q_proj"
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*proj": 3, "qkv": 20}}
KINDS = {
    "every layer, the tower's convolution too": {"target_modules": ["proj", "qkv", "up_proj"]},
    "rsLoRA and patterns": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "DoRA": {"target_modules": ["proj", "q_proj", "down_proj"], "use_dora": True},
    "biases": {"target_modules": ["q_proj", "qkv"], "lora_bias": True, "bias": "all"},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "embeddings that stay tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "merger"]},
    "saved embeddings": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
    "saved embeddings that stay tied": {
        "target_modules": ["v_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its files have the names of transformers 4, and PEFT writes those of transformers 5."""
    return families.write("qwen2_vl", tmp_path_factory.mktemp("qwen"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def _adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapters.write(tiny, folder, target_modules=["q_proj"])
    return folder


@pytest.fixture
def adapter(_adapter, tmp_path):
    return shutil.copytree(_adapter, tmp_path / "adapter")


def edit(adapter, tensors=lambda tensors: tensors, **settings):
    config, file = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: each.clone() for name, each in tensors(load_file(file)).items()}, file)


def fingerprint(model, **flags):
    return Weights(Checkpoint.find(str(model), **flags), "float32").fingerprint()


@torch.no_grad()
def check_merge(checkpoint, unmerged):
    inputs = Processor(checkpoint)([Turn("user", [scene(size=(60, 60)), "What is this?"])])
    expected = unmerged(**inputs).logits
    torch.testing.assert_close(
        models.load(checkpoint, torch.float32)(**inputs).logits, expected, atol=1e-4, rtol=0
    )
    with unmerged.disable_adapter():
        assert (unmerged(**inputs).logits - expected).abs().max() > 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_equals_peft(qwen, tmp_path, kind):
    unmerged = adapters.write(qwen, tmp_path, **KINDS[kind])
    assert unmerged.config.tie_word_embeddings
    check_merge(Checkpoint.find(str(qwen), adapter=str(tmp_path)), unmerged)
    start_encoder(shutil.copytree(qwen, tmp_path, dirs_exist_ok=True))
    start_decoder(tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, "all-linear") for name in ("qwen2_5_vl", "qwen3_vl", "glm4v", "internvl_hf")),
        ("qwen3_5", "all-linear"),
        ("qwen3_5_moe", ["in_proj_qkv", "in_proj_b", "q_proj", "shared_expert_gate"]),
        ("qwen3_vl_moe", ["q_proj", "o_proj", "qkv"]),
    ],
)
def test_pefts_names_fit_each_familys_published_names(tmp_path, name, targets):
    model, twin = (
        families.write(name, tmp_path / "model"),
        families.write_twin(name, tmp_path / "twin"),
    )
    unmerged = adapters.write(twin, tmp_path / "adapter", target_modules=targets)
    check_merge(Checkpoint.find(str(model), adapter=str(tmp_path / "adapter")), unmerged)


def test_an_adapter_with_old_names_fits_a_model_with_new_ones(tmp_path):
    model, adapter = families.write_twin("qwen2_vl", tmp_path / "model"), tmp_path / "adapter"
    unmerged = adapters.write(model, adapter, target_modules="all-linear")
    file = adapter / "adapter_model.safetensors"
    old = {
        name.replace("language_model.", "").replace("model.visual", "visual"): tensor
        for name, tensor in load_file(file).items()
    }
    torch.save(old, file.with_suffix(".bin"))
    file.unlink()
    check_merge(Checkpoint.find(str(adapter)), unmerged)


def test_lora_on_stacked_experts_is_refused(tmp_path):
    model = families.write_twin("qwen3_vl_moe", tmp_path)
    adapters.write(model, model, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(StartupError, match="LoRA on stacked experts"):
        fingerprint(model)


def test_the_copies_that_peft_saves_of_the_embeddings_are_merged(qwen, tmp_path):
    saved = ["embed_tokens", "lm_head"]
    unmerged = adapters.write(qwen, tmp_path, target_modules=["v_proj"], modules_to_save=saved)
    unmerged.save_pretrained(tmp_path, save_embedding_layers=True)
    check_merge(Checkpoint.find(str(qwen), adapter=str(tmp_path)), unmerged)


def test_an_adapter_that_is_the_trained_part_of_a_state_dict(qwen, tmp_path):
    """Its names still have the adapter's name and PEFT's wrappers, also in their middle."""
    settings = {"target_modules": ["v_proj"], "modules_to_save": ["merger"], "use_dora": True}
    unmerged = adapters.write(qwen, tmp_path, **settings)
    parts = "lora_", "merger"
    own = {n: t for n, t in unmerged.state_dict().items() if any(part in n for part in parts)}
    edit(tmp_path, lambda _: own)
    check_merge(Checkpoint.find(str(qwen), adapter=str(tmp_path)), unmerged)


@pytest.mark.parametrize(
    ("name", "save"), [("non_lora_state_dict.bin", torch.save), ("vit.safetensors", save_file)]
)
def test_what_a_trainer_saved_beside_the_adapter_is_merged(qwen, tmp_path, name, save):
    unmerged = adapters.write(qwen, tmp_path, target_modules=["v_proj", "qkv"])
    shutil.copy(qwen / "config.json", tmp_path)
    without = fingerprint(tmp_path)
    # The head is tied, so it changes too, although it is not among the named parameters.
    trained = {n: t.data for n, t in unmerged.named_parameters() if "lora_" not in n}
    for tensor in trained.values():
        tensor += 0.05 * torch.randn_like(tensor)
    save(trained, tmp_path / name)
    check_merge(Checkpoint.find(str(tmp_path)), unmerged)
    assert fingerprint(tmp_path) != without


def test_an_adapter_changes_the_head_of_internlm2(tmp_path):
    model = families.write("internlm2", tmp_path)
    head = Weights(Checkpoint(model), "float32").stored["language_model.output.weight"].mapped()
    up, down = torch.randn(len(head), 2), torch.randn(2, head.shape[1])
    factors = {"output.lora_A.weight": down, "output.lora_B.weight": up}
    save_file(factors, model / "adapter_model.safetensors")
    (model / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    start_decoder(model)
    merged = Weights(Checkpoint(model), "float32").read("language_model.output.weight", *head.shape)
    torch.testing.assert_close(merged, head + 3 * up @ down)


def test_the_fingerprint_has_the_adapter_wherever_it_is(tiny, adapter, tmp_path):
    beside = shutil.copytree(adapter, shutil.copytree(tiny, tmp_path / "both"), dirs_exist_ok=True)
    merged = fingerprint(tiny, adapter=str(adapter))
    assert fingerprint(beside) == fingerprint(adapter) == merged != fingerprint(tiny)
    assert fingerprint(beside, adapter="none") == fingerprint(tiny)
    skipped = Checkpoint.find(str(beside), adapter="none")
    assert Checkpoint.from_settings(skipped.as_settings()).adapter is None
    edit(adapter, lora_alpha=1)
    scaled = fingerprint(adapter)
    edit(adapter, lambda tensors: {name: 2 * each for name, each in tensors.items()})
    assert len({merged, scaled, fingerprint(adapter)}) == 3
    with pytest.raises(StartupError, match="there are two"):
        fingerprint(beside, adapter=str(adapter))


def test_a_config_that_is_left_over_from_a_merge_gets_a_warning(tiny, adapter, caplog):
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"no adapter_model\.safetensors"):
        fingerprint(adapter)
    assert fingerprint(shutil.copytree(tiny, adapter, dirs_exist_ok=True)) == fingerprint(tiny)
    assert "already merged" in caplog.text


def added(name, *shape):
    return {"tensors": lambda tensors: tensors | {name: torch.ones(shape)}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "LOHA"}, "peft_type is LOHA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [5]}, "Activated LoRA"),
        ({"use_qalora": True}, "uses use_qalora"),
        ({"r": 8}, r"lora_B is \[64, 4\].*\[64, 8\]"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is not valid"),
        ({"base_model_name_or_path": "/gone"}, "/gone is not a folder.*--adapter"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"tensors": lambda _: {}}, "has no tensors"),
        ({"tensors": lambda all: {n: t for n, t in all.items() if "_A" in n}}, "_B is missing"),
        (added(f"{Q_PROJ}.lora_E", 4), "q_proj.lora_E has no place"),
        (added(f"{Q_PROJ}.lora_B.bias", 64), "q_proj.bias has no place"),
        (added("base_model.model.score.weight", 2, 64), "score.weight has no place"),
        (added("base_model.model.lm_head.weight", 999, 64), "added tokens"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, changes, words):
    edit(adapter, **changes)
    with pytest.raises(StartupError, match=words):
        fingerprint(adapter)


def test_only_the_layers_that_are_not_quantised_take_an_adapter(qwen, tmp_path):
    awq.quantise(qwen, packed := tmp_path / "awq")
    adapters.write(qwen, tmp_path / "tower", target_modules=["qkv"])
    assert fingerprint(packed, adapter=str(tmp_path / "tower")) != fingerprint(packed)
    adapters.write(qwen, tmp_path / "text", target_modules=["q_proj"])
    with pytest.raises(StartupError, match=r"q_proj\.weight, which is quantised"):
        fingerprint(packed, adapter=str(tmp_path / "text"))


@pytest.mark.parametrize(
    ("kind", "words"), [("w4a16", "may have been rescaled"), ("gptq", ""), ("fp8_by_block", "")]
)
def test_a_float_layer_among_quantised_ones(qwen, tmp_path, kind, words):
    pack, settings = formats.FORMATS[kind]
    packed, twin = tmp_path / "packed", tmp_path / "twin"
    formats.quantise(qwen, packed, {"mlp": pack}, settings, twin=twin)
    adapters.write(twin, tmp_path / "mlp", target_modules=["up_proj"])
    with pytest.raises(StartupError, match=r"up_proj\.weight, which is quantised"):
        fingerprint(packed, adapter=str(tmp_path / "mlp"))
    unmerged = adapters.write(twin, packed, target_modules=["v_proj"])
    if words:
        with pytest.raises(StartupError, match=words):
            fingerprint(packed)
    else:
        check_merge(Checkpoint(packed), unmerged)
        start_decoder(packed)
