import base64
import random
import re
from unittest import mock
from urllib.parse import quote
from urllib.request import urlopen

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tandem_core.api import data_urls
from tandem_core.api.data_urls import decode
from tandem_core.errors import InvalidMedia, InvalidRequest
from tests.support.messages import clip, user, video

ENCODERS = [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]
HEADERS = [
    "data:;base64,",
    "data:video/webm;codecs=vp8,opus;base64,",
    "data:video/x-matroska;codecs=avc1,opus;base64,",
    'data:video/mp4; codecs="avc1.42E01E, mp4a.40.2";base64,',
    "data:image/png;name=猫, 2.png;base64,",
    "data:image/png;name=a%20b.png;charset=utf-8;base64,",
    "DATA:IMAGE/PNG; BASE64 ,",
]
SLICE_SIZES = st.integers(3, 9)


def decode_in_slices(url, size):
    with mock.patch.object(data_urls, "_SLICE_CHARACTERS", size):
        return decode(url)


@pytest.mark.parametrize("size", [1, 2, 3, 786_431, 786_432, 2_000_000])
@pytest.mark.parametrize("encode", ENCODERS)
def test_files_of_any_length_come_back_whole(size, encode):
    data = random.Random(size).randbytes(size)
    digits = encode(data).decode()
    assert decode(f"data:;base64,{digits},{digits.rstrip('=')}") == [data, data]


def test_a_browsers_recording_gets_the_answer_of_its_file(server):
    plain, recorded = video(clip(), num_frames=2), video(clip(), num_frames=2)
    recorded["video_url"]["url"] = HEADERS[1] + base64.b64encode(clip()).decode()
    assert server.ask(user(recorded)).tokens == server.ask(user(plain)).tokens


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:;base64,A", "cut short"),
        ("data:;base64,AAAAA===", "cut short"),
        ("data:;base64,AA==AAAA", "goes on after a ="),
        ("data:;base64,AA==AA", "goes on after a ="),
        ("data:;base64,AAA!", "it has '!'"),
        ("data:;base64,b'AAAA'", 'it has "\'"'),
        ("data:;base64,AAAA%FF", "it has 'ÿ'"),
        ("data:;base64,AAAA…", "not ASCII"),
        ("data:image/png;base64,data:image/png;base64,AAAA", "data: twice"),
        ("data:image/png;base64,", "no bytes after it"),
        ("data:video/jpeg;base64,AAAA,", "no bytes after it"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png,iVBORw0KGgo%2B", "no ;base64"),
        ("data:image/png,base64,iVBORw0KGgo=", "no ;base64"),
        ("data:image/png:base64,iVBORw0KGgo=", "no ;base64"),
        ("data:video/webm;codecs=vp8,opus,GkXfo59C", "no ;base64"),
        ("data:video/webm;codecs=vp8,opus;base64GkXfo59C", "no ;base64"),
    ],
)
def test_a_malformed_url_is_blamed_and_not_its_file(url, cause):
    with pytest.raises((InvalidRequest, InvalidMedia), match=f"^The data: URL .*{cause}"):
        decode(url)


@given(
    st.sampled_from(HEADERS),
    st.lists(st.binary(min_size=1, max_size=70), min_size=1, max_size=3),
    st.sampled_from(ENCODERS),
    st.sampled_from([str, quote, lambda digits: digits.replace("=", "")]),
    SLICE_SIZES,
)
def test_any_files_come_back_from_any_spelling(header, files, encode, respell, size):
    url = header + ",".join(respell(encode(file).decode()) for file in files)
    assert decode_in_slices(url, size) == files


@given(st.lists(st.sampled_from([*"%%%aF0,;= ", ";base64,"])).map("".join), SLICE_SIZES)
def test_percent_encoding_is_read_as_urllib_reads_it(text, size):
    url = f"data:image/png;charset=binary,%89PNG{text}."
    with urlopen(url) as expected:
        assert decode_in_slices(url, size) == [expected.read()]


@given(st.text("AQ/-= \n!", max_size=14), SLICE_SIZES)
@example("AAAA====AA", 4)
def test_digits_are_read_as_the_standard_library_reads_them_or_refused(text, size):
    parts = re.fullmatch(r"([AQ/-]+)=*", "".join(text.split()))
    if parts and len(parts[1]) % 4 != 1:
        expected = base64.urlsafe_b64decode(parts[1] + "==")
        assert decode_in_slices(f"data:;base64,{text}", size) == [expected]
    else:
        with pytest.raises((InvalidRequest, InvalidMedia), match=r"^The data: URL"):
            decode_in_slices(f"data:;base64,{text}", size)
