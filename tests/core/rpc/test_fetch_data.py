"""Fetch's `data` messages, against protobuf's own serializer and parser."""

import random

import pytest
from google.protobuf.message import DecodeError

from tandem_core.contract import CHUNK_BYTES
from tandem_core.rpc.fetch_data import parse, serialize
from tandem_core.v1.encoder_pb2 import FetchResponse

# A varint grows by a byte at each power of 128.
SIZES = [1, 127, 128, 128**2 - 1, 128**2, CHUNK_BYTES, CHUNK_BYTES + 1, 128**3 - 1, 128**3]


@pytest.mark.parametrize("size", SIZES)
def test_the_bytes_are_protobufs(size):
    data = random.Random(size).randbytes(size)
    assert serialize(memoryview(data)) == tuple(
        FetchResponse(data=data[at : at + CHUNK_BYTES]).SerializeToString()
        for at in range(0, size, CHUNK_BYTES)
    )


@pytest.mark.parametrize("size", [0, *SIZES])
def test_data_is_parsed_without_a_copy(size):
    data = random.Random(size).randbytes(size)
    serialized = FetchResponse(data=data).SerializeToString()
    view = parse(serialized)
    assert view.obj is serialized and view.tobytes() == data


def test_other_messages_are_left_to_protobuf():
    for fields in ({}, {"heartbeat": {}}, {"header": {"handle": b"\x12\x01a"}}):
        assert parse(FetchResponse(**fields).SerializeToString()) == FetchResponse(**fields)
    serialized, unknown_field = FetchResponse(data=b"rows").SerializeToString(), b"\x78\x01"
    assert parse(serialized + unknown_field) == b"rows"
    with pytest.raises(DecodeError):
        parse(serialized[:-1])
