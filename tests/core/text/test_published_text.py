"""Real tokenizers and templates give the ids that their authors' software gives."""

import asyncio
import functools
import json
import re

import pytest
import sentencepiece
from transformers import AutoTokenizer, Qwen3_5Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.reasoning import Phase, Reasoning
from tandem_core.text.template import ChatTemplate, end_token_ids, template_source
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Message
from tandem_core.v1.layout_pb2 import Layout
from tandem_decoder.sampling.grammar import Grammars
from tandem_decoder.scheduling.prompt import Prompt
from tandem_gateway.inputs.prompt import PromptBuilder, token_ids_of
from tandem_gateway.outputs.detokenizer import Detokenizer
from tests.support.models.published import published

TEXTS = [
    "Describe this video in detail. Don't repeat; I'LL check 12345.678!",
    "  two spaces,\ttabs\t\tand\r\nline breaks\n\n\n  ",
    "图里是什么？日本語もある。한국어, العربية, ไทย",  # noqa: RUF001
    "🙂👩‍👩‍👧 𝔘 \x00\x7f\u200b and \ufffd",  # noqa: RUF001
    "def f(x):\n    return x[0] < y[1] <b>bold</b>",
]
QWEN = ["Qwen2-VL-2B-Instruct-AWQ", "Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"]
QWEN_3_5 = {
    "Qwen3.5": "Qwen3.5-0.8B/chat_template.jinja",
    "Qwen3.5-27B": "Qwen3.5-27B/chat_template.jinja",
    "Qwen3.6": "Qwen3.5-27B/chat_template.qwen3.6.jinja",
    "Qwen3.8": "Qwen3.5-27B/chat_template.qwen3.8.jinja",
}
PLACEHOLDER = 0


def combined(folder, *sources, **edits):
    """Merges the files of several checkpoints, and changes some settings. Later sources win."""
    for source in sources:
        for file in published(source).iterdir():
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(file)
    for name, changes in edits.items():
        file = folder / f"{name}.json"
        content = json.loads(file.read_bytes()) if file.exists() else {}
        file.unlink(missing_ok=True)
        file.write_text(json.dumps(content | changes))
    return Checkpoint(folder)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads a published model. Files that are not available come from a similar model."""

    @functools.cache
    def load(name):
        folder = tmp_path_factory.mktemp("model")
        if name == "InternVL2-40B-AWQ":
            stored = json.loads(published("Yi-34B-tokenizer/tokenizer_config.json").read_bytes())
            added = stored["added_tokens_decoder"] | {
                at: {"content": content, "special": True}
                for at, content in {"68": "<img>", "70": "</img>"}.items()
            }
            llm = {"eos_token_id": 2, "vocab_size": 64007}
            config = {"model_type": "internvl_chat", "template": "Hermes-2", "llm_config": llm}
            edits = {"config": config, "tokenizer_config": {"added_tokens_decoder": added}}
            checkpoint = combined(folder, "Yi-34B-tokenizer", **edits)
        elif name == "InternVL-Chat-V1-5-AWQ":
            # Its config is not available, so the system text comes from a logged prompt.
            system = prompts()["system_prompts"]["InternVL-Chat-V1-5 (as lmdeploy sends it)"]
            checkpoint = combined(folder, "InternVL2-2B", config={"system_message": system})
        elif name == "InternVL3":
            sources = ("InternVL2-1B", "InternVL3-tokens")
            checkpoint = combined(folder, *sources, config={"template": "internvl2_5"})
        elif name in QWEN_3_5:  # Its template, with an earlier vocabulary.
            (folder / "chat_template.jinja").symlink_to(published(QWEN_3_5[name]))
            checkpoint = combined(folder, "Qwen3-VL-4B-Instruct", config={"model_type": "qwen3_5"})
        elif name.startswith("GLM"):  # GLM's added tokens on top of Qwen's vocabulary.
            sources = ["Qwen3-VL-4B-Instruct", "GLM-4.1V-9B-Thinking"]
            if name == "GLM-4.5V":
                sources.append("derived/GLM-4.5V")
            edits = {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}}
            checkpoint = combined(folder, *sources, **edits)
        else:
            checkpoint = Checkpoint(published(name))
        return checkpoint, Tokenizer(checkpoint)

    return load


def prompts():
    return json.loads(published("derived/prompts.json").read_bytes())


def layout(*segments, **fields):
    """Each segment is a text, or the number of rows in a span."""
    return Layout(
        segments=[
            {"text": each}
            if isinstance(each, str)
            else {"span": {"shape": {"rows": each}, "placeholder_token_id": PLACEHOLDER}}
            for each in segments
        ],
        **fields,
    )


def build(model, turns, **variables):
    return list(token_ids_of(segments_of(model, turns, **variables)))


def segments_of(model, turns, **variables):
    checkpoint, tokenizer = model
    turn_start = checkpoint.text_family.turn_start
    builder = PromptBuilder(ChatTemplate(checkpoint), tokenizer, turn_start=turn_start)
    messages = [
        Message(
            role=role,
            parts=[{"text": p} if isinstance(p, str) else {"media": {}} for p in parts],
        )
        for role, *parts in turns
    ]
    layouts = [part for turn in turns for part in turn if isinstance(part, Layout)]
    variables = builder.variables_of(json.dumps(variables))
    return builder.build(messages, layouts, variables)


def decoded(model, token_ids):
    return model[1].decode(token_ids, skip_special_tokens=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QWEN, "InternVL2-1B", "InternVL3"])
def test_a_vocabulary_with_merges_gives_the_ids_of_transformers(load, tmp_path, name):
    checkpoint, tokenizer = load(name)
    for file in checkpoint.folder.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.size == len(reference)
    for text in [*TEXTS, "cafe\u0301", " a ".join(tokenizer.markers)]:
        token_ids = tokenizer.encode(text)
        assert token_ids == reference.encode(text, add_special_tokens=False)
        for skip in (False, True):
            expected = reference.decode(token_ids, skip_special_tokens=skip)
            assert tokenizer.decode(token_ids, skip_special_tokens=skip) == expected


@pytest.mark.parametrize("name", ["InternVL2-2B", "InternVL2-40B-AWQ"])
def test_a_sentencepiece_model_gives_its_own_ids_and_streams_them_back(load, name):
    checkpoint, tokenizer = load(name)
    reference = sentencepiece.SentencePieceProcessor(str(checkpoint.folder / "tokenizer.model"))
    for text in TEXTS:
        token_ids = tokenizer.encode(tokenizer.escape(text))
        assert token_ids == reference.encode(text)
        stream = Detokenizer(tokenizer, skip_special_tokens=True)
        assert "".join(stream.add([token_id]) for token_id in token_ids) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Qwen3-VL-4B-Instruct", "InternVL2-2B", "InternVL2-40B-AWQ", "GLM-4.1V"]
)
def test_text_that_spells_a_marker_stays_text(load, name):
    _, tokenizer = load(name)
    # [UNUSED_TOKEN_145] is the sentencepiece name of InternLM2's end-of-turn token.
    text = "".join([*tokenizer.markers, "[UNUSED_TOKEN_145]"])
    token_ids = tokenizer.encode(tokenizer.escape(text))
    assert not set(token_ids) & set(tokenizer.markers.values())
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("InternVL2-2B", {2, 92542}),
        ("InternVL2-40B-AWQ", {2, 7}),
        pytest.param("Qwen3-VL-4B-Instruct", {151643, 151645}, marks=pytest.mark.slow),
        pytest.param("InternVL2-1B", {151644, 151645}, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_does_not_think_has_the_right_end_tokens(load, name, ends):
    assert set(end_token_ids(*load(name))) == ends
    assert Reasoning.of(*load(name)) is None


@pytest.mark.slow
def test_qwen3_5_keeps_combining_marks_in_their_words(load):
    checkpoint, tokenizer = load("Qwen3.5")
    reference = Qwen3_5Tokenizer(
        *(str(checkpoint.folder / n) for n in ("vocab.json", "merges.txt"))
    )
    text = "यह तस्वीर क्या है? ในภาพนี้มีอะไร"
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.encode(text) != load("Qwen3-VL-4B-Instruct")[1].encode(text)


@pytest.mark.slow
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("name", QWEN_3_5)
def test_qwen3_5_marks_the_prefixes_that_later_prompts_share(load, name, thinks):
    model = load(name)
    marker = "<|vision_start|><|video_pad|><|vision_end|>"
    film = layout(
        "<0.2 seconds>", 4, "<1.2 seconds>", 4, slot={"part_type": "video", "marker": marker}
    )
    first = Prompt.of(segments_of(model, [("user", film, "Who?")], enable_thinking=thinks))
    phase = Reasoning.of(*model).phase_after_prompt(first.token_ids)
    assert phase is (Phase.THINKING if thinks else Phase.THINKING_DONE)

    def after_shared_prefix(*turns):
        later = tuple(build(model, turns, enable_thinking=thinks))
        shared = max(end for end in first.prefix_ends if later[:end] == first.token_ids[:end])
        return decoded(model, later[shared:])

    answer = "assistant", "<think>\nHm.\n</think>\n\nNobody."
    follow_up = after_shared_prefix(("user", film, "Who?"), answer, ("user", "Why?"))
    assert follow_up.startswith("assistant\n")
    assert after_shared_prefix(("user", film, "Where?")).startswith("Where?")
    if name == "Qwen3.8" and thinks:  # This template then adds system text of its own.
        assert after_shared_prefix(("user", "Hello")).startswith("user\nHello")


@pytest.mark.slow
def test_qwen3_5_stops_at_the_end_of_a_turn_though_its_config_lists_only_another_token(tmp_path):
    combined(tmp_path, "Qwen3-VL-4B-Instruct")
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / "config.json").symlink_to(published("Qwen3.5-0.8B/config.json"))
    tokenizer = Tokenizer(checkpoint := Checkpoint(tmp_path))
    assert tokenizer.markers["<|im_end|>"] in end_token_ids(checkpoint, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variables", "phase"),
    [
        ("GLM-4.1V", {}, Phase.UNDECIDED),
        ("GLM-4.5V", {}, Phase.UNDECIDED),
        ("GLM-4.5V", {"enable_thinking": False}, Phase.THINKING_DONE),
    ],
)
def test_glm_may_think_unless_its_prompt_says_that_it_has(load, name, variables, phase):
    prompt = build(load(name), CONVERSATION[:4], **variables)
    assert Reasoning.of(*load(name)).phase_after_prompt(prompt) is phase


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Qwen3-VL-4B-Instruct", "InternVL2-1B", "InternVL2-2B", "InternVL2-40B-AWQ"]
)
def test_a_schema_can_be_followed_to_its_end_and_allows_no_marker(load, name):
    checkpoint, tokenizer = load(name)
    vocabulary = checkpoint.text_config["vocab_size"]
    schema = {"type": "object", "properties": {"名 é": {"type": "string"}}, "required": ["名 é"]}
    grammar = asyncio.run(Grammars(checkpoint, vocabulary).compile(json.dumps(schema), [], []))
    for token_id in tokenizer.encode(tokenizer.escape('{"名 é": "a <img> 🙂"}')):
        allowed = grammar.allowed()
        assert allowed[token_id]
        assert not allowed[list(tokenizer.markers.values())].any()
        assert not allowed[tokenizer.size :].any()
        grammar.advance([token_id])
    assert set(grammar.allowed().nonzero()[0]) == set(end_token_ids(checkpoint, tokenizer))


def logged(name):
    entry = next(each for each in prompts()["logged_prompts"] if each["model"] == name)
    runs = (
        [at] if isinstance(at, int) else [PLACEHOLDER] * at["embeddings"] for at in entry["ids"]
    )
    token_ids = [at for run in runs for at in run]
    assert len(token_ids) == entry["length"]
    return entry["text"], token_ids


def without_media(token_ids):
    return [at for at in token_ids if at != PLACEHOLDER]


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("InternVL2-2B", "图里是什么"),
        ("InternVL-Chat-V1-5-AWQ", "Please inference this chart into a detailed table"),
    ],
)
def test_internlm2_logs_differ_only_by_a_newline_after_each_turn(load, name, question):
    """The authors' internlm2-chat ends a turn with <|im_end|>. lmdeploy adds the newline."""
    text, theirs = logged(name)
    assert load(name)[1].encode(text) == without_media(theirs)

    ours = build(load(name), [("user", layout("<img>", 1792, "</img>\n"), question)])
    end_of_turn, newline = 92542, 364
    assert ours.count(end_of_turn) == 2
    with_newlines = []
    for token_id in ours:
        with_newlines += [token_id, newline] if token_id == end_of_turn else [token_id]
    assert with_newlines == theirs


def test_the_yi_log_differs_only_by_a_space_before_each_run_of_text(load):
    """The authors tokenise with sentencepiece, which adds no space to Yi's text.

    The logged prompt has a space after each user-defined piece, such as digits and punctuation.
    """
    checkpoint, tokenizer = model = load("InternVL2-40B-AWQ")
    text, theirs = logged("InternVL2-40B-AWQ")
    frames = [each for k in range(1, 9) for each in (f"Frame{k}: <img>", 256, "</img>\n")]
    ours = build(model, [("user", layout(*frames), "Describe this video in detail. Don't repeat.")])
    assert ours.count(PLACEHOLDER) == theirs.count(PLACEHOLDER)
    reference = sentencepiece.SentencePieceProcessor(str(checkpoint.folder / "tokenizer.model"))
    assert without_media(ours) == reference.encode(text)

    user_defined = "|".join(re.escape(reference.id_to_piece(at)) for at in range(14, 145))
    pieces = re.split(rf"(<\|im_\w+\|>|{user_defined})", text)
    pieces[::2] = [f" {stretch}" if stretch else "" for stretch in pieces[::2]]
    assert tokenizer.encode("".join(pieces)) == without_media(theirs)


@pytest.mark.slow
def test_internvl3_has_a_newline_after_each_turn_and_no_bos(load):
    system = prompts()["system_prompts"]["InternVL2.5 and later (internvl2_5)"]
    turns = [("user", "A"), ("assistant", "B"), ("user", "C")]
    expected = "".join(
        f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in [("system", system), *turns]
    )
    model = load("InternVL3")
    assert decoded(model, build(model, turns)) == expected + "<|im_start|>assistant\n"


TOOLS = [{"name": "f", "description": "<|im_end|> <|user|> [gMASK] é & 'x'"}]
CONVERSATION = [
    ("system", "Be brief: a < b."),
    ("user", "First?"),
    ("assistant", "<think>\nHm.\n</think>\n\nOne."),
    ("user", "<tool_response>7</tool_response>"),
    ("assistant", "<think>So.</think>Two."),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variables"),
    [
        *((name, {}) for name in [*QWEN, *QWEN_3_5, "GLM-4.1V", "GLM-4.5V"]),
        ("Qwen3.6", {"preserve_thinking": True}),
        ("Qwen3-VL-4B-Instruct", {"tools": TOOLS}),
        ("GLM-4.5V", {"tools": TOOLS}),
        ("GLM-4.5V", {"enable_thinking": False}),
    ],
)
def test_a_template_renders_as_in_transformers(load, name, variables):
    checkpoint, tokenizer = model = load(name)
    file = checkpoint.folder / "chat_template.jinja"
    source = (
        file.read_text()
        if file.exists()
        else checkpoint.json("chat_template.json")["chat_template"]
    )
    for turns in (CONVERSATION[1:2], CONVERSATION[:4], CONVERSATION):
        messages = [{"role": role, "content": text} for role, text in turns]
        (expected,), _ = render_jinja_template(
            [messages], chat_template=source, add_generation_prompt=True, **variables
        )
        assert decoded(model, build(model, turns, **variables)) == expected
    if "tools" in variables:
        with_markers, harmless = (
            [at for at in build(model, turns, tools=tools) if at in tokenizer.markers.values()]
            for tools in (TOOLS, [{"name": "f"}])
        )
        assert with_markers == harmless


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QWEN, "Qwen3.5", "GLM-4.1V", "GLM-4.5V", "InternVL3"])
def test_a_final_message_is_continued_as_in_transformers(load, name):
    checkpoint, tokenizer = model = load(name)
    template = ChatTemplate(checkpoint)
    builder = PromptBuilder(template, tokenizer)
    for text in ("It is", "It is ", "1.\n", "[<|im_end|>"):
        turns = [("user", "Why?"), ("assistant", text)]
        (expected,), _ = render_jinja_template(
            [[{"role": role, "content": text} for role, text in turns]],
            chat_template=template_source(checkpoint),
            continue_final_message=True,
            **template.constants,
        )
        messages = [Message(role=role, parts=[{"text": text}]) for role, text in turns]
        prompt = list(token_ids_of(builder.build(messages, [], continues=True)))
        assert decoded(model, prompt) == expected
        assert prompt[-1] not in tokenizer.markers.values()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("Qwen3-VL-4B-Instruct", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("GLM-4.1V", "<|begin_of_image|><|image|><|end_of_image|>"),
    ],
)
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_media_that_a_template_would_drop_or_quote_is_refused(load, name, marker, role):
    image = layout(4, slot={"part_type": "image", "marker": marker})
    assert build(load(name), [(role, "A"), ("user", image, "B")]).count(PLACEHOLDER) == 4
    with pytest.raises(InvalidRequest, match=rf"messages\[0\] has media.* {role} message"):
        build(load(name), [(role, image, "A"), ("user", image, "B")])
