"""Loading a chat template, and rendering it with content as a string or as parts."""

import json
from datetime import date

import pytest

from tandem_core.errors import InvalidRequest, StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.template import ChatTemplate, Turn

TURNS = [Turn("user", [{"type": "text", "text": text} for text in "AB"]), Turn("assistant", [])]


def template(folder, content):
    (folder / "config.json").write_text("{}")
    source = "{% for turn in messages %}[" + content + "]{% endfor %}"
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(Checkpoint(folder))


@pytest.mark.parametrize(
    "content",
    [
        "{{ '' + turn.content }}",
        "{% for part in turn.content %}{{ part.text }}{% endfor %}",
        "{{ turn.content[0].text.strip() }}",
    ],
    ids=["strings only", "parts only", "first part only"],
)
def test_text_is_given_in_the_form_that_the_template_takes(tmp_path, content):
    assert template(tmp_path, content).render(TURNS) == "[AB][]"


def test_a_template_that_shows_no_text_is_refused_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="leaves out the text"):
        template(tmp_path, "{{ turn.role }}")


def text_turn(text, role="user"):
    return Turn(role, [{"type": "text", "text": text}])


def stored(folder, **files):
    for name, content in ({"config": {}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ChatTemplate(Checkpoint(folder))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{% generation %}{{ turn.content }}{% endgeneration %}", "<é🙂> & b"),
        ("{{ turn.content | tojson }}", '"<é🙂> & b"'),
        ("{{ turn.content | tojson(ensure_ascii=True) }}", r'"<\u00e9\ud83d\ude42> & b"'),
        ("{{ turn.content.split('<é')[-1] }}", "🙂> & b"),
        ("{{ turn.content }}{{ '<é' in turn.content }}", "<é🙂> & bTrue"),
        ("{{ turn.content }}{{ turn.content.startswith(('[', '<')) }}", "<é🙂> & bTrue"),
        ("{{ turn.content | replace('<é🙂>', '<marker>') }}", "<marker> & b"),
    ],
)
def test_a_template_can_search_and_quote_text(tmp_path, content, expected):
    assert template(tmp_path, content).render([text_turn("<é🙂> & b")]) == f"[{expected}]"


def test_a_template_can_tell_the_date(tmp_path):
    dated = template(tmp_path, "{{ strftime_now('%Y-%m-%d') }}{{ turn.content }}")
    before, rendered, after = date.today(), dated.render([text_turn("")]), date.today()
    assert rendered in (f"[{before}]", f"[{after}]")
    assert dated.variables == []


def test_a_template_can_refuse_a_message_and_quote_it(tmp_path):
    refusing = template(
        tmp_path, "{{ raise_exception(turn.content) if loop.index0 else turn.content }}"
    )
    with pytest.raises(InvalidRequest, match="refuses this: <b>"):
        refusing.render([text_turn("a"), text_turn("<b>")])


def test_of_several_named_templates_the_default_is_used(tmp_path):
    named = [
        {"name": name, "template": name + "{{ messages[0].content }}{{ eos_token == '</s>' }}"}
        for name in ("tool_use", "default")
    ]
    config = {"chat_template": named, "eos_token": {"content": "</s>"}}
    assert stored(tmp_path, tokenizer_config=config).render([text_turn(" ")]) == "default True"
    with pytest.raises(StartupError, match="no default chat template"):
        stored(tmp_path, tokenizer_config={"chat_template": named[:1]})


@pytest.mark.parametrize(
    ("name", "tokenizer_config", "start", "end"),
    [
        ("internlm2-chat", {"bos_token": "<s>"}, "<s>", "<|im_end|>"),
        ("Hermes-2", {"bos_token": "<s>", "add_bos_token": False}, "", "<|im_end|>"),
        ("internvl2_5", {"bos_token": None}, "", "<|im_end|>\n"),
    ],
)
def test_an_original_internvl_has_the_format_that_its_config_names(
    tmp_path, name, tokenizer_config, start, end
):
    config = {"model_type": "internvl_chat", "template": name, "system_message": "Usual"}
    unused = {"chat_template": "{{ messages[0].content }}"}
    chat = stored(tmp_path, config=config, tokenizer_config=tokenizer_config | unused)
    for system, opening in {"Usual": [], "Own": [text_turn("Own", "system")]}.items():
        assert chat.render([*opening, text_turn("Hi")]) == (
            f"{start}<|im_start|>system\n{system}{end}<|im_start|>user\nHi{end}"
            "<|im_start|>assistant\n"
        )
    assert chat.variables == ["add_generation_prompt"]


def test_an_unknown_conversation_format_is_refused_at_the_start(tmp_path):
    with pytest.raises(StartupError, match=r"phi3-chat.*These are: internlm2-chat"):
        stored(tmp_path, config={"model_type": "internvl_chat", "template": "phi3-chat"})
