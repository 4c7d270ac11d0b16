"""From the decoder's tokens to the client's text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1.gateway_pb2 import Completion, Delta
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tandem_gateway.outputs.processor import OutputProcessor
from tests.support.models.tiny_model import SPECIAL_TOKENS

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint(tiny))


def stream(tokenizer, token_ids, per_message=1, ending=FINISH_REASON_LENGTH, **completion):
    answer, pieces = OutputProcessor(tokenizer, Completion(**completion)), []
    for at in range(0, len(token_ids), per_message):
        finish_reason = ending if at + per_message >= len(token_ids) else 0
        answer.process(token_ids[at : at + per_message], delta := Delta(), finish_reason)
        pieces.append(delta.text)
        if answer.finish_reason:
            break
    return pieces, answer


def test_a_character_whose_bytes_span_tokens_is_sent_whole(tokenizer):
    token_ids = tokenizer.encode("图里🙂é")
    pieces, _ = stream(tokenizer, token_ids)
    assert len(token_ids) == 12
    assert [piece for piece in pieces if piece] == ["图", "里", "🙂", "é"]
    assert b"".join(map(tokenizer.piece, token_ids)) == "图里🙂é".encode()


@seeded
@given(st.data())
def test_joined_pieces_equal_the_whole_text_for_any_tokens(tokenizer, data):
    token_ids = data.draw(st.lists(st.integers(0, tokenizer.size - 1), min_size=1))
    skip = data.draw(st.booleans())
    pieces, _ = stream(tokenizer, token_ids, data.draw(st.integers(1, 4)), skip_special_tokens=skip)
    whole = tokenizer.decode(token_ids, skip_special_tokens=skip)
    assert "".join(pieces) == whole.removeprefix(" ")


@seeded
@given(st.text("xy图", min_size=1), st.text("xy图", min_size=1, max_size=4), st.integers(1, 4))
def test_nothing_of_a_stop_string_is_sent(tokenizer, text, stop, per_message):
    pieces, answer = stream(tokenizer, tokenizer.encode(text), per_message, stop=[stop])
    before, found, _ = text.partition(stop)
    assert "".join(pieces) == before
    assert answer.finish_reason == (FINISH_REASON_STOP if found else FINISH_REASON_LENGTH)
    assert answer.token_ids == tokenizer.encode(before + found)


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    pieces, answer = stream(tokenizer, tokenizer.encode("xy;"), 2, FINISH_REASON_STOP)
    assert ("".join(pieces), len(answer.token_ids)) == ("xy", 3)


def test_a_stop_string_does_not_count_before_min_tokens(tokenizer):
    pieces, _ = stream(tokenizer, tokenizer.encode("x;y;z"), stop=[";"], sampling={"min_tokens": 2})
    assert "".join(pieces) == "x;y"


@seeded
@given(st.lists(st.sampled_from([*SPECIAL_TOKENS[:4], "<", "image>", "<ima", "ge>"]) | st.text()))
def test_escaped_texts_never_spell_a_special_token_even_together(tokenizer, texts):
    token_ids = tokenizer.encode("".join(map(tokenizer.escape, texts)))
    assert min(token_ids, default=len(SPECIAL_TOKENS)) >= len(SPECIAL_TOKENS)
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "".join(texts)
