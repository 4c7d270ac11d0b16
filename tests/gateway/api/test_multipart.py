"""Forms that httpx writes are read back, however the network cuts them into chunks."""

import asyncio
from itertools import pairwise

import httpx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from starlette.requests import Request

from tandem_core.errors import InvalidRequest
from tandem_gateway.api.http.body.multipart import UploadForm

CONTENT_TYPE = "multipart/form-data; boundary=edge"
NEAR_BOUNDARIES = [b"\r\n", b"\r", b"--", b"-", b"edg", b"\r\n--edg", b"--edge--", b"\r\n\r\n"]
FILES = st.lists(st.sampled_from(NEAR_BOUNDARIES) | st.binary(max_size=4)).map(b"".join)
NAMES = st.text("ab ;=,'*猫é.", min_size=1, max_size=8)
FIELDS = st.dictionaries(NAMES, st.text(max_size=6), max_size=2)
CUTS = st.lists(st.integers(0, 400), max_size=30)


def form_of(*parts):
    headers = {"Content-Type": CONTENT_TYPE}
    return httpx.Request("POST", "/", files=parts, headers=headers).read()


def read(body, cuts=()):
    """Returns the file's name, its bytes and the fields."""
    chunks = (body[start:end] for start, end in pairwise([0, *sorted(cuts), None]))

    async def receive():
        chunk = next(chunks, None)
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def parse():
        scope = {"type": "http", "headers": [(b"content-type", CONTENT_TYPE.encode())]}
        form = UploadForm(Request(scope, receive))
        data = b"".join([chunk async for chunk in form.file_chunks()])
        return form.filename, data, form.fields

    return asyncio.run(parse())


@given(NAMES, FILES, FIELDS, st.integers(0, 2), CUTS)
def test_a_file_and_its_fields_come_back_in_any_order(name, data, fields, place, cuts):
    assume(b"\r\n--edge" not in b"\r\n" + data)
    parts = [(key, (None, value)) for key, value in fields.items()]
    parts.insert(place, ("file", (name, data)))
    assert read(form_of(*parts), cuts) == (name, data, fields)


def test_a_form_that_is_cut_off_anywhere_is_refused():
    body = form_of(("file", ("a.png", b"\x89PNG\r\n--")), ("purpose", (None, "vision")))
    for length in range(len(body.rstrip())):
        with pytest.raises(InvalidRequest, match="cut short"):
            read(body[:length])
