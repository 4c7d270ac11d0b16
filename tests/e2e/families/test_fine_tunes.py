"""Fine-tunes, as their tools export them, through all three tiers."""

import json
import shutil

import pytest
import torch

from tandem.verify.processors import Turn
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tandem_core.text.template import ChatTemplate, check_shows_images
from tandem_core.text.tokenizer import Tokenizer
from tandem_encoder.families.registry import family_of
from tandem_gateway.inputs.sampling_params import SamplingDefaults
from tests.e2e.serving.checks import SCORED, check_parity, check_reply, top_logprobs
from tests.support.messages import image, scene, user
from tests.support.models import adapters, tiny_model
from tests.support.models import tiny as families
from tests.support.models.reference import Reference
from tests.support.tiers.cluster import PATIENCE_S, Reply, body_of
from tests.support.tiers.ports import free_ports
from tests.tandem.cli.test_serve import serving
from tests.tandem.verify.test_verify import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")

TEXT_ONLY = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"
OTHER_TEMPLATE = tiny_model.TEMPLATE.replace("Assistant:", "Assistant: A story")


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def check_template(model, **flags):
    checkpoint = Checkpoint.find(str(model), **flags)
    check_shows_images(ChatTemplate(checkpoint), checkpoint, Tokenizer(checkpoint))


def reference_with(unmerged, model):
    reference = Reference(model)
    reference.model = unmerged.eval().base_model.model
    return reference


@pytest.mark.slow
def test_an_adapter_and_a_template_reach_every_tier_and_rank(tiny, tmp_path):
    adapter, template = tmp_path / "adapter", tmp_path / "template.jinja"
    unmerged = adapters.write(tiny, adapter, target_modules="all-linear", modules_to_save=["norm"])
    template.write_text(OTHER_TEMPLATE)
    reference = reference_with(unmerged, tiny)
    reference.processor.transformers.chat_template = OTHER_TEMPLATE
    flags = f"--chat-template={template}", "--dtype=float32", "--tp=2"
    question = user(image(scene()), "What is this?")
    with serving(adapter, tmp_path, *flags) as served:
        served.wait_until_ready()
        body = body_of([question], SCORED | {"max_tokens": 8})
        reply = Reply(served.http.post("/v1/chat/completions", json=body).json())
    check_reply(reply, reference, question)


def test_an_adapter_beside_the_weights_changes_a_tied_head_and_recurrent_layers(tiers, tmp_path):
    model = families.write("qwen3_5", tmp_path, tie_word_embeddings=True)
    reference = Reference(model)
    targets = r".*\.(proj|in_proj_\w+|out_proj|q_proj)|lm_head"
    adapted = adapters.write(model, model, target_modules=targets, modules_to_save=["norm"])
    reference.model = adapted.base_model.model
    encoder = tiers.start("encoder", model, dtype="float32", media_workers=1)
    server = tiers.server(model, encoder, dtype="float32")
    check_parity(server, reference, user(image(scene()), "What is this?"), max_tokens=4)


def test_verify_takes_an_adapter_and_a_template(tiers, tiny, tmp_path):
    adapters.write(tiny, tmp_path, target_modules="all-linear")
    (template := tmp_path / "template.jinja").write_text(OTHER_TEMPLATE)
    own = {"adapter": tmp_path, "chat_template": template}
    encoder = tiers.start("encoder", tiny, dtype="float32", media_workers=1, **own)
    server = tiers.server(tiny, encoder, dtype="float32", gateway_flags=own, **own)
    flags = f"--adapter={tmp_path}", f"--chat-template={template}"
    result = verify(server, *flags, "--max-tokens=2")
    assert result.exit_code == 0 and "how the adapter is merged" in result.stdout, result.output
    for flag in flags:
        assert "fingerprints differ" in verify(server, flag).output


@pytest.mark.slow
@pytest.mark.real_model
def test_an_adapter_that_peft_trained_on_the_real_model(tiers, tmp_path):
    model, picture = Checkpoint.find(DEFAULT_MODEL).folder, scene()
    targets = ["q_proj", "v_proj", "down_proj", "fc2"]
    unmerged = adapters.attached(model, target_modules=targets, modules_to_save=["connector"])
    reference = reference_with(unmerged, model)
    turns = [Turn("user", [picture, "What is this?"]), Turn("assistant", ["A zorblax."])]
    inputs = reference.inputs(turns, (), do_image_splitting=False)
    labels = inputs["input_ids"].clone()
    labels[:, :-12] = -100
    optimizer = torch.optim.AdamW([p for p in unmerged.parameters() if p.requires_grad], lr=1e-3)
    for _ in range(2):
        unmerged(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    unmerged.save_pretrained(tmp_path)

    server = tiers.server(
        tmp_path, tiers.start("encoder", tmp_path, dtype="float32"), dtype="float32"
    )
    question = user(image(picture, detail="low"), "What is this?")
    reply = check_parity(server, reference, question, max_tokens=12)

    def distance():
        inputs = reference.inputs_for([question], reply)
        expected = reference.logprobs(inputs, reply.tokens).topk(SCORED["top_logprobs"]).values
        return (expected.flatten() - torch.tensor(top_logprobs(reply))).abs().max().item()

    from_peft = distance()
    with unmerged.disable_adapter():
        from_base = distance()
    print(f"Top logprobs differ by {from_peft:.5f} from PEFT, and {from_base:.1f} from the base")
    assert from_base > 1000 * from_peft


@pytest.mark.parametrize(
    "template", [TEXT_ONLY, "{% for m in messages %}{{ m.content }}{% endfor %}"]
)
def test_a_template_for_text_only_is_refused_until_another_is_given(tiny, copy, template):
    (copy / "chat_template.jinja").write_text(template)
    with pytest.raises(StartupError, match=r"for text only.*--chat-template"):
        check_template(copy)
    check_template(copy, chat_template=str(tiny / "chat_template.jinja"))


def test_a_gateway_does_not_start_with_a_template_for_text_only(tiers, copy):
    (copy / "chat_template.jinja").write_text(TEXT_ONLY)
    gateway = tiers.start("gateway", copy, port=free_ports(1)[0])
    assert gateway.process.wait(PATIENCE_S) == 1
    assert "--chat-template" in gateway.log.read_text()


def test_only_another_template_changes_the_digest(tiny, tmp_path):
    def digest(template):
        return Checkpoint.find(str(tiny), chat_template=str(template)).metadata_digest

    (file := tmp_path / "t.jinja").write_text(OTHER_TEMPLATE)
    own = Checkpoint(tiny).metadata_digest
    assert digest(tiny / "chat_template.jinja") == own != digest(OTHER_TEMPLATE) == digest(file)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + OTHER_TEMPLATE,
        json.dumps({"chat_template": OTHER_TEMPLATE}, indent=2),
        json.dumps({"chat_template": [{"name": "default", "template": OTHER_TEMPLATE}]}),
        f" {json.dumps(OTHER_TEMPLATE)},\n",
    ],
    ids=["byte order mark", "JSON", "named", "copied with its quotes"],
)
def test_a_template_is_read_as_people_save_it(tiny, tmp_path, saved):
    (file := tmp_path / "template.txt").write_text(saved, encoding="utf-8", newline="\r\n")
    for given in (str(file), saved):  # Helm's --set-file gives the text.
        assert Checkpoint.find(str(tiny), chat_template=given).chat_template == OTHER_TEMPLATE


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (None, "Cannot read the chat template.*No such file"),
        (OTHER_TEMPLATE.encode("utf-16"), "Save it in UTF-8"),
        (b'{"model_type": "smolvlm"}', "has no Jinja template"),
        (b'{"chat_template": "{{ messages }}",}', "is not valid JSON"),
        (b'// Mine\n{"chat_template": "{{ messages }}"}', "is not valid JSON"),
        (f"```jinja\n{OTHER_TEMPLATE}\n```".encode(), "Markdown"),
        (b"\n{% for %}", "The --chat-template is broken at line 2"),
        (json.dumps(OTHER_TEMPLATE + "\nA").strip('"').replace(r"\n ", " ").encode(), "backslash"),
    ],
    ids=["missing", "UTF-16", "empty", "comma", "comment", "fence", "bad Jinja", "escaped"],
)
def test_a_template_that_cannot_be_used_is_refused_with_the_cause(tiny, tmp_path, saved, words):
    if saved:
        (tmp_path / "template").write_bytes(saved)
    with pytest.raises(StartupError, match=words):
        check_template(tiny, chat_template=str(tmp_path / "template"))


def test_the_files_that_are_saved_with_an_adapter_replace_the_models(tiny, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 1}')
    checkpoint = Checkpoint(tiny, tmp_path)
    assert checkpoint.chat_template == OTHER_TEMPLATE
    assert checkpoint.json("preprocessor_config.json") == {"size": 1}
    for name in ("tokenizer.json", "video_preprocessor_config.json"):
        assert checkpoint.path(name).parent == tiny
    assert checkpoint.metadata_digest != Checkpoint(tiny, None, OTHER_TEMPLATE).metadata_digest


@pytest.mark.parametrize(("name", "words"), [("qwen2_vl", "pixels"), ("internvl_hf", "tiles")])
def test_a_missing_preprocessor_config_gets_a_warning(tmp_path, caplog, name, words):
    family_of(Checkpoint(families.write(name, tmp_path)))
    assert not caplog.text
    for file in tmp_path.glob("*processor_config.json"):
        file.unlink()
    family_of(Checkpoint(tmp_path))
    assert "no preprocessor_config.json, so Tandem assumes" in caplog.text and words in caplog.text


def test_smolvlm_has_no_defaults_for_its_preprocessor_config(copy):
    (copy / "preprocessor_config.json").unlink()
    with pytest.raises(StartupError, match=r"preprocessor_config\.json"):
        family_of(Checkpoint(copy))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"do_sample": True}, "has no top_k"),
        ({"suppress_tokens": [5], "num_beams": 1}, "has suppress_tokens, which"),
        ({"do_sample": True, "top_k": 20, "suppress_tokens": [], "typical_p": 1.0}, ""),
    ],
)
def test_sampling_that_differs_from_transformers_is_logged(copy, caplog, config, words):
    (copy / "generation_config.json").write_text(json.dumps(config))
    SamplingDefaults(Checkpoint(copy), Tokenizer(Checkpoint(copy)))
    assert words in caplog.text and len(caplog.records) == bool(words)
