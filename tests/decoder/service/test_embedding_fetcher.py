"""Receiving embeddings: rows that come in many messages, and the limit on pinned memory."""

import asyncio
import contextlib
import math
from types import SimpleNamespace

import pytest
import torch

from tandem_compute import capacity, embeddings
from tandem_core.errors import ContractViolation
from tandem_core.v1.encoder_pb2 import FetchResponse
from tandem_decoder.service.embedding_fetcher import _Reader
from tandem_decoder.service.receive_buffers import ReceiveBuffers


def received(rows, chunk_bytes):
    shape, data = embeddings.shape_of(rows), embeddings.as_bytes(rows)
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
    header = FetchResponse(header={"handle": b"h", "shape": shape})
    messages = iter([header, *chunks, FetchResponse(summary={})])

    async def read():
        return next(messages)

    buffers = ReceiveBuffers(torch.device("cpu"))
    reader = _Reader(SimpleNamespace(read=read), SimpleNamespace(name=""), "", buffers)
    return asyncio.run(reader.receive({b"h": shape}))[0][b"h"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunk_bytes", [1, 7, 16])
def test_every_value_is_received_and_checked_even_if_two_messages_split_it(dtype, chunk_bytes):
    rows = torch.randn(3, 2, 4).to(dtype)
    assert torch.equal(received(rows, chunk_bytes), rows)
    for position in range(rows.numel()):
        spoiled = rows.clone()
        spoiled.view(-1)[position] = math.inf
        with pytest.raises(ContractViolation, match="has 1 NaN or infinite"):
            received(spoiled, chunk_bytes)


def test_pinned_memory_is_counted_as_torch_keeps_it(monkeypatch):
    empty, pinned = torch.empty, []

    def pin(size, pin_memory, **options):
        pinned.append(size)
        return empty(size, **options)

    monkeypatch.setattr(torch, "empty", pin)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(capacity, "machine_bytes", lambda: 16 * 2048)

    buffers = ReceiveBuffers(torch.device("cuda", 1))

    def allocate(size):
        return asyncio.run(buffers.allocate(size))

    # Two blocks of 1,024 bytes reach the limit, and a view keeps each in use.
    views = [allocate(size)[:1] for size in (600, 601)]
    assert len(allocate(602)) == 602
    views.clear()
    allocate(100)  # The free blocks have another size.
    allocate(603)
    assert pinned == [600, 601, 603]
