"""A template sees a user's real text, and that text never becomes a marker."""

import functools
import json
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.safe_template import SafeTemplate
from tandem_core.text.template import ChatTemplate, Turn
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Message
from tandem_gateway.inputs.prompt import PromptBuilder, token_ids_of

MARKERS = ["<|user|>", "<|end|>", "<think>", "</think>", "[gMASK]", "/nothink"]
THOUGHT = " <think>é [gMASK]</think> a<|end|> "
# A template with this line builds markers from parts, so more of the user's text is escaped.
OPENS_A_MARKER = "{{ '<|' + messages[0].role + '|>' }}"
STARTS = pytest.mark.parametrize("start", ["<|user|>", OPENS_A_MARKER], ids=["whole", "in parts"])


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Checks that a prompt has the text that transformers renders, and returns its markers."""
    folder = tmp_path_factory.mktemp("model")
    alphabet = {character: n for n, character in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    stored = tokenizers.Tokenizer(models.BPE(alphabet, []))
    stored.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stored.decoder = decoders.ByteLevel()
    stored.add_special_tokens(MARKERS)
    stored.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    tokenizer = Tokenizer(Checkpoint(folder))
    spellings = {token_id: marker for marker, token_id in tokenizer.markers.items()}

    @functools.cache
    def builder_of(source):
        # ChatTemplate probes a template at the start, without the variables that `source` needs.
        guarded = "{% if is_test is undefined %}{{ messages[0].content }}{% else %}" + source
        (folder / "chat_template.jinja").write_text(guarded + "{% endif %}")
        return PromptBuilder(ChatTemplate(Checkpoint(folder)), tokenizer)

    def check(source, *contents, reasoning="", **variables):
        """Each of `contents` is one message's list of texts."""
        builder = builder_of(source)
        messages = [
            Message(role="user", parts=[{"text": t} for t in texts], reasoning_content=reasoning)
            for texts in contents
        ]
        checked = builder.variables_of(json.dumps(variables | {"is_test": True}))
        token_ids = list(token_ids_of(builder.build(messages, [], checked)))

        extra = {"reasoning_content": reasoning} if reasoning else {}
        chat = [{"role": "user", "content": "".join(texts), **extra} for texts in contents]
        (expected,), _ = render_jinja_template([chat], chat_template=source, **variables)
        assert tokenizer.decode(token_ids, skip_special_tokens=False) == expected
        return [spellings[token_id] for token_id in token_ids if token_id in spellings]

    return check


@STARTS
@pytest.mark.parametrize(
    "body",
    [
        "{% set e = '</think>' %}{{ content.split(e)[-1] }}",
        "{% macro after(text, e) %}{{ text.split(e)[-1] }}{% endmacro %}"
        "{{ after(content, '</think>') }}",
        "{{ content.split('</think' ~ '>')[0].rpartition('<think' + '>') | join('|') }}",
        "{{ content.split('</THINK>' | lower)[-1] }}{{ content.split(sep='<think>')[0] }}",
        "{{ content | replace('</think>', '') }}{{ content.replace('<think>', '<|user|>') }}",
        "{{ content | trim(' <>') }}{{ content.strip().removeprefix('<think>') }}",
        "{% set e = '</think>' %}{{ e in content }}{{ e not in 'a' ~ content }}",
        "{% set e = '</think>' %}{{ content[content.index(e):] }}{{ content.count(e) }}",
        "{% set block %}{{ content | trim }}{% endset %}{{ block.startswith(('a', '<think>')) }}",
        "{{ content[1:8] == '<think>' }}{{ '<a' < content[1:8] < '<z' }}",
        "{{ content.split() | select('eq', 'a<|end|>') | map('upper') | join }}",
        "{{ (content + '</think>').split('</think>') | length }}",
        "{{ (content + '</think>').split('</think>')[1] }}",
        "{% for character in content if character != '<' %}{{ character }}{% endfor %}",
        "{{ content | tojson }}{{ messages | tojson(ensure_ascii=True) }}",
        "{{ messages }}{{ content | e }}{{ content | title }}{{ '%s.' % content }}",
        "{{ ', '.join(messages | map(attribute='content')) }}",
    ],
)
def test_a_template_sees_the_real_text(check, start, body):
    source = start + "{% set content = messages[0].content %}" + body + "<|end|>"
    assert check(source, [THOUGHT]) == ["<|user|>", "<|end|>"]


@STARTS
def test_the_markers_of_a_template_survive_a_search_in_the_same_string(check, start):
    source = start + "{{ ('[gMASK]' + messages[0].content).split('</think>')[0] }}"
    assert check(source, [THOUGHT]) == ["<|user|>", "[gMASK]"]


@STARTS
def test_a_template_can_look_up_keys_in_variables(check, start):
    source = start + (
        "{{ tool.name }}{{ tool['<think>'] }}{{ tool.get('end') }}"
        "{{ 'end' in tool }}{{ {'<|end|>': 1}[tool.name] }}{{ tool | tojson }}{{ tool }}"
    )
    tool = {"name": "<|end|>", "<think>": ["[gMASK]"], "end": 2}
    assert check(source, ["a"], tool=tool) == ["<|user|>"]


@pytest.mark.parametrize(
    "body",
    [
        "<|{{ name }}|>",
        "{{ '<|' ~ name | upper | lower ~ '|>' }}",
        "{{ '<|%s|>' % name }}",
        "{{ '<|{}|>'.format(name) }}",
        "{{ '<|NAME|>' | replace('NAME', name) }}",
        "{{ '<|NAME|>'.replace('NAME', name) }}",
        "{{ '<|en' + name[-1] + '|>' }}",
        "{% for key in {name: 1} %}<|{{ key }}|>{% endfor %}",
    ],
)
def test_text_cannot_complete_a_marker_that_the_template_starts(check, body):
    assert check("[gMASK]" + body, ["a"], name="end") == ["[gMASK]"]


def test_text_is_refused_if_its_characters_cannot_be_traced(check):
    source = "{{ (messages[0].content.split() | sort)[0] }}"
    assert check(source, ["b a"]) == []
    with pytest.raises(InvalidRequest, match="cannot be told apart"):
        check(source, ["b <|end|>"])  # A stand-in sorts after "b", and "<" sorts before it.


def test_a_variable_that_is_nested_too_deeply_to_escape_is_the_callers_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ not note }}")
    template = SafeTemplate(ChatTemplate(Checkpoint(tmp_path)), MARKERS)
    note = "<|end|>"
    for _ in range(sys.getrecursionlimit()):
        note = [note]
    with pytest.raises(InvalidRequest) as raised:
        template.render([Turn("user", [])], {"note": note})
    assert raised.value.param == "chat_template_kwargs"


FRAGMENTS = sorted({part for m in MARKERS for n in range(len(m)) for part in (m[:n], m[n:])})
TEXTS = st.lists(
    st.sampled_from([*MARKERS, "user", "end", " ", "\n"])
    | st.sampled_from(FRAGMENTS)
    | st.text(max_size=2),
    max_size=4,
).map("".join)
CUTS_AND_JOINS = """
{%- set e = '</think>' %}
{%- macro answer(text) %}{{ text.split(e)[-1] | trim }}{% endmacro %}
{%- for message in messages %}{{ message.content }}{% endfor %}
{%- for message in messages %}{{ answer(message.content) ~ message.reasoning_content }}{% endfor %}
{{- note[1:] + note[:-1] + note.replace(' ', '') + note.split('<think>') | join }}
{{- '|> [gMASK]' }}{{ {note: [note]} | tojson }}"""


@pytest.mark.parametrize(
    ("end", "markers"),
    [("<|end|>", ["<|end|>"]), ("<|{{ note }}|><{{ messages[0].content }}>", [])],
    ids=["whole", "in parts"],
)
@given(st.lists(st.lists(TEXTS, max_size=2), min_size=1, max_size=2), TEXTS, TEXTS)
def test_no_text_gives_a_marker_that_the_template_did_not_write(
    check, end, markers, contents, reasoning, note
):
    found = check(CUTS_AND_JOINS + end, *contents, reasoning=reasoning, note=note)
    assert found == ["[gMASK]", *markers]
