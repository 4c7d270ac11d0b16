"""The JSON reader gives what json.loads gives, wherever the chunks end."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem_core.errors import InvalidRequest
from tandem_gateway.api.http.body.json_reader import JsonReader

TEXTS = st.builds(
    lambda text, copies: text * copies,
    st.text(st.sampled_from('a"\\u/\n,[{d8é😀\udc00'), max_size=8),
    st.sampled_from([1, 1, 300]),
)
DOCUMENTS = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


def read(data, size):
    reader = JsonReader()
    reader.feed(data[:4])
    for at in range(4, len(data), size):
        reader.feed(data[at : at + size])
    reader.feed(b"", is_last=True)
    return reader.parse(lambda _: True)


@settings(derandomize=True, max_examples=150)
@given(DOCUMENTS, st.booleans(), st.sampled_from([5, 7, 13, 97, 10**6]), st.data())
def test_any_document_whole_or_damaged_is_read_as_json_loads_reads_it(value, is_ascii, size, data):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig"]))
    whole = json.dumps([value], ensure_ascii=is_ascii).encode(encoding, "surrogatepass")
    assert read(whole, size) == json.loads(whole)

    at = data.draw(st.integers(0, len(whole) - 1))
    damaged = whole[:at] + data.draw(st.sampled_from([b"", b'"', b"\\", b"\n"])) + whole[at + 1 :]
    try:
        expected = json.loads(damaged)
    except ValueError:
        with pytest.raises(InvalidRequest, match="not valid JSON"):
            read(damaged, size)
    else:
        assert read(damaged, size) == expected


def test_a_long_string_is_held_once():
    data = b'{"url": "' + b"AB\\/C" * 4_000_000 + b'"}'
    tracemalloc.start()
    try:
        size = len(read(data, 1 << 16)["url"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 16_000_000 and peak < 1.1 * size


@pytest.mark.parametrize(
    "value",
    ["QUJD" * 2_000_000, "😀 text" * 300_000, [{"role": "user", "content": "Hi"}] * 10_000],
    ids=["media", "text", "messages"],
)
def test_a_body_needs_under_half_as_much_again_as_it_counts_in_the_limit(value):
    data, reader = json.dumps([value]).encode(), JsonReader()
    tracemalloc.start()
    try:
        for at in range(0, len(data), 1 << 16):
            reader.feed(data[at : at + (1 << 16)])
        reader.feed(b"", is_last=True)
        counted = reader.memory_bytes
        assert reader.parse(lambda _: True) == [value]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * counted
