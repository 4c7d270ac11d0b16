"""PyAV 18 and 19 differ in how they read a file's tags."""

import io

import pytest

from tandem.verify.media import read_clip
from tests.support.media.drawing import Upload, film, number_on

# FFmpeg writes only UTF-8, so this is replaced in the finished file, by as many bytes.
PLACEHOLDER, LATIN_1 = "cafe au lait", "café au lait".encode("latin-1")


def tag_the_file(stream):
    stream.container.metadata["title"] = PLACEHOLDER


def tag_the_stream(stream):
    stream.metadata.update(title=PLACEHOLDER, handler_name=PLACEHOLDER)


@pytest.mark.parametrize("tag", [tag_the_file, tag_the_stream])
@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_video_whose_tags_are_not_utf8_is_read(tmp_path, container, tag):
    data = film(3, container, "mpeg4", prepare=tag).replace(PLACEHOLDER.encode(), LATIN_1)
    assert LATIN_1 in data

    assert Upload(tmp_path / "clip", data).numbers() == [0, 1, 2]
    by_verify = read_clip(io.BytesIO(data), [0, 0.2])
    assert [number_on(frame) for frame in by_verify.frames] == [0, 2]
