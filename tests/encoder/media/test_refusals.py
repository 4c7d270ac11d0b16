import random
import struct
import zlib

import pytest
from PIL import Image

from tandem_core.errors import InvalidMedia, MediaTooLarge, TandemError
from tandem_encoder.media.types import MediaLimits
from tests.support.media.damaging import cut_in
from tests.support.media.drawing import encoded, film, numbered

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"]


def refusal(file, error=InvalidMedia, **options):
    with pytest.raises(error) as caught:
        file.probe(**options)
    assert file.file.path.name not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", [None, "image", "video"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "an HTML page"),
        (b'<?xml version="1.0"?>\n<svg/>', "an SVG drawing"),
        (b'{"error": "expired"}', "JSON"),
        (b"ID3\4" + bytes(200), "sound with no video"),
        (b"Plain words.\n" * 500, "not a supported"),
        (bytes(5000), "not a supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_media_is_called_by_its_name(upload, kind, data, cause):
    assert cause in refusal(upload(data), kind=kind)


@pytest.mark.parametrize("format_name", ["PPM", "ICO", "TGA", "EPS", "JPEG2000"])
def test_formats_that_are_not_listed_are_not_parsed(upload, format_name):
    assert "not a supported" in refusal(upload(encoded(numbered(), format_name)))


def test_a_file_that_is_gone_is_refused_without_its_path(upload):
    file = upload(b"")
    file.file.path.unlink()
    assert "cannot be read" in refusal(file)


def test_a_video_sent_as_an_image_is_told_how_to_be_sent(upload):
    assert "Send it as a video" in refusal(upload(film(3)), kind="image")
    assert "Send it as a video" in refusal(upload([encoded(numbered(), "PNG")] * 2), kind="image")


def test_a_playlist_cannot_read_the_file_beside_it(upload, monkeypatch):
    neighbour = upload(film(20, "mpegts")).file.path
    neighbour = neighbour.rename(neighbour.with_suffix(".ts"))
    monkeypatch.chdir(neighbour.parent)
    for playlist in (
        f"ffconcat version 1.0\nfile {neighbour.name}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{neighbour}\n#EXT-X-ENDLIST\n",
    ):
        assert "a playlist" in refusal(upload(playlist.encode()))


@pytest.mark.parametrize("format_name", IMAGE_FORMATS)
@pytest.mark.parametrize("kept", [0.15, 0.9])
def test_a_truncated_image_is_refused_before_any_work(upload, format_name, kept):
    data = encoded(numbered(), format_name)
    if format_name != "JPEG":
        kept = min(kept, 0.5)  # With more, it is read with a warning.
    assert "truncated" in refusal(upload(data[: int(len(data) * kept)]), kind="image")


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi", "flv"])
def test_a_video_that_is_mostly_cut_off_is_refused_and_not_shortened(upload, container):
    data = film(200, container)
    assert "truncated" in refusal(upload(cut_in(data, 12)))


def test_a_recording_that_never_got_its_index_is_called_truncated(upload):
    data = film(10)
    assert "truncated" in refusal(upload(data[: data.rindex(b"moov") - 4]))
    data = film(10, "wtv", "mpeg2video", rate=25)
    assert "truncated" in refusal(upload(data[: len(data) * 3 // 4]))


def test_an_unknown_codec_is_named_as_the_cause(upload):
    assert "codec" in refusal(upload(film(3, "avi", "mpeg4").replace(b"FMP4", b"QQQQ")))


def test_too_many_pixels_are_refused_with_the_size_and_the_flag(upload):
    image = encoded(numbered(), "PNG")
    for data in (image, [image], film(2)):
        message = refusal(upload(data), MediaTooLarge, limits=MediaLimits(max_pixels=6143))
        assert "96x64" in message and "6,143" in message and "--max-media-pixels" in message
        upload(data).probe(limits=MediaLimits(max_pixels=6144))


def claiming_size(width, height):
    data = bytearray(encoded(numbered(), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return data


def test_the_default_admits_a_200_megapixel_photo_but_no_bomb(upload):
    assert upload(claiming_size(16320, 12240)).probe().width == 16320
    assert "--max-media-pixels" in refusal(upload(claiming_size(65000, 65000)), MediaTooLarge)


@pytest.mark.parametrize("size", [(1, 20_000_000), (100_001, 2)])
def test_a_thin_picture_is_refused_by_the_limit_on_a_side(upload, size):
    data = bytearray(encoded(numbered(), "PNG"))
    struct.pack_into(">II", data, 16, *size)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    message = refusal(upload(data), MediaTooLarge)
    assert "100,000" in message and "--max-media-side" in message
    assert upload(data).probe(limits=MediaLimits(max_side=max(size))).width == size[0]


def test_a_picture_that_outgrows_the_limit_mid_stream_is_refused(upload):
    clip = upload(film(10, "mpegts") + film([Image.new("RGB", (640, 480))] * 10, "mpegts"))
    with pytest.raises(MediaTooLarge, match="640x480"):
        clip.pictures(limits=MediaLimits(max_pixels=10_000))


def test_too_many_frames_are_refused_and_not_thinned(upload):
    limits = MediaLimits(max_frames=5)
    for data in (film(6), [encoded(numbered(), "PNG")] * 6):
        message = refusal(upload(data), MediaTooLarge, limits=limits, num_frames=-1)
        assert "6 frames" in message and "limit of 5" in message and "--max-media-frames" in message


def test_the_default_count_respects_a_lower_limit(upload):
    assert len(upload(film(60)).times(limits=MediaLimits(max_frames=5))) == 5


@pytest.mark.parametrize("name", [*IMAGE_FORMATS, "mp4", "matroska", "avi", "mpegts"])
def test_a_damaged_file_is_read_or_refused_but_raises_nothing_else(upload, name):
    intact = encoded(numbered(), name) if name in IMAGE_FORMATS else film(20, name)
    draw = random.Random(0)
    for _ in range(25):
        data = bytearray(intact)
        for _ in range(8):
            data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            upload(data).pictures(limits=MediaLimits(max_pixels=10**6))
        except TandemError as error:
            assert "upload-" not in str(error)
