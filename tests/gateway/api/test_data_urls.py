import base64
import random

import pytest

from tandem_core.errors import InvalidRequest
from tandem_gateway.api.http.data_urls import decode


@pytest.mark.parametrize("size", [0, 1, 2, 3, 786_431, 786_432, 2_000_000])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_files_of_any_length_come_back_whole(size, encode):
    data = random.Random(size).randbytes(size)
    digits = encode(data).decode()
    assert decode(f"data:;base64,{digits},{digits.rstrip('=')}") == [data, data]


@pytest.mark.parametrize("digits", ["A", "AA==AAAA", "AAA!", "AAAAA==="])
def test_broken_base64_is_refused_and_not_guessed_at(digits):
    with pytest.raises(InvalidRequest, match="not valid base64"):
        decode(f"data:;base64,{digits}")
