"""Whatever text is around an image, the prompt is what the tokenizers library makes of it."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.escaping import MEDIA_MARK, Escaper
from tandem_core.text.template import ChatTemplate
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Message
from tandem_core.v1.layout_pb2 import Layout
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE
from tandem_gateway.inputs.prompt import PromptBuilder, token_ids_of
from tests.support.models.tiny_model import END_TOKEN, IMAGE_TOKEN, SPECIAL_TOKENS

MARKERS = SPECIAL_TOKENS[:4]
HALVES = [half for marker in MARKERS for half in (marker[:3], marker[3:])]
PIECES = st.sampled_from([*MARKERS, *HALVES, "{{ 1 }}", "\\ud800"]) | st.text(max_size=2)
TEXTS = st.lists(PIECES, max_size=4).map("".join)
IMAGE = Layout(
    kind=MEDIA_KIND_IMAGE,
    slot={"part_type": "image", "marker": "<image>"},
    segments=[{"span": {"placeholder_token_id": IMAGE_TOKEN, "shape": {"rows": 1}}}],
)


@pytest.fixture(scope="module")
def builder(tiny):
    return PromptBuilder(ChatTemplate(Checkpoint(tiny)), Tokenizer(Checkpoint(tiny)))


@pytest.fixture(scope="module")
def as_plain_text(tiny):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return lambda text: tokenizer.encode(text).ids


@given(st.lists(TEXTS, max_size=2), st.lists(TEXTS, max_size=2))
def test_text_around_an_image_stays_text(builder, as_plain_text, before, after):
    parts = [{"text": text} for text in ["A", *before, *after]]
    parts.insert(1 + len(before), {"media": {}})
    prompt = builder.build([Message(role="user", parts=parts)], [IMAGE])
    assert list(token_ids_of(prompt)) == [
        SPECIAL_TOKENS.index("<|im_start|>"),
        *as_plain_text("User: A" + "".join(before)),
        IMAGE_TOKEN,
        *as_plain_text("".join(after)),
        END_TOKEN,
        *as_plain_text("\nAssistant:"),
    ]


@given(st.lists(st.text("<[]^-\\/aAß猫", min_size=1, max_size=3)), st.booleans(), st.data())
def test_escaping_hides_any_markers_and_can_be_undone(markers, every_character, data):
    text = "".join(data.draw(st.lists(st.sampled_from([*markers, "<"]) | st.text(max_size=2))))
    escaped = Escaper(markers, every_character=every_character).escape(text)
    assert not any(marker in escaped for marker in [*markers, MEDIA_MARK])
    assert Escaper(markers).unescape(escaped) == text
