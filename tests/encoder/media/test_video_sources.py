"""Videos from phones, cameras, recorders and broadcasts look as they do in a player."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media.damaging import packets_of
from tests.support.media.drawing import SIZE, WHITE, distance, encoded, film, numbered, remuxed

HEVC = {"x265-params": "log-level=none:pools=none"}


def with_tracks(container, *tracks):
    """Each track is a scale and the numbers on its frames. All are enabled."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as output:
        streams = [output.add_stream("libx264", 10, width=96 * n, height=64 * n) for n, _ in tracks]
        for stream in streams:
            stream.disposition = av.stream.Disposition.default.value
        for stream, (_, numbers) in zip(streams, tracks, strict=True):
            for number in numbers:
                output.mux(stream.encode(av.VideoFrame.from_image(numbered(number))))
            output.mux(stream.encode())
    return buffer.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_motion_photo_gives_its_clip_and_not_its_larger_still(upload, container):
    clip = upload(with_tracks(container, (2, [99]), (1, range(40))))
    assert clip.numbers(num_frames=4) == [5, 15, 25, 35]
    assert (clip.probe().warnings, clip.probe().conversions) == ((), ("track 1",))
    assert upload(with_tracks(container, (1, range(40)), (2, [97, 98]))).numbers(fps=0.5) == [0, 20]


def test_a_short_clip_goes_before_a_few_larger_stills(upload):
    clip = upload(with_tracks("mp4", (2, [97, 98, 99]), (1, range(12))))
    assert clip.numbers(num_frames=2) == [3, 9]


def test_a_second_video_track_is_skipped_with_a_warning(upload):
    clip = upload(with_tracks("matroska", (1, range(4)), (2, range(10, 14))))
    assert clip.numbers() == [10, 11, 12, 13]
    assert clip.probe().warnings == (
        "The file has 2 video tracks. Only track 2 (192x128) is read.",
    )
    assert clip.probe().conversions == ()


def dahua_recording(count):
    data, size_and_codec = b"", bytes([0x80, 0, 96 // 8, 64 // 8, 0x81, 0, 2, 10])
    for number, packet in enumerate(packets_of(film(count, "h264", options={"bf": "0"}))):
        kind, size = 0xFD if packet.is_keyframe else 0xFC, packet.size + 40
        date = 24 << 26 | 1 << 22 | 1 << 17 | number // 10
        data += struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, size, date, number * 100, 8)
        data += size_and_codec + bytes(packet) + struct.pack("<4sI", b"dhav", size)
    return data


def test_a_recorders_own_container_is_read(upload):
    clip = upload(dahua_recording(80))
    assert clip.numbers(num_frames=8) == list(range(5, 80, 10))
    assert clip.times(num_frames=2) == [2, 6]
    assert (clip.probe().duration_s, clip.probe().warnings) == (8, ())


def test_a_television_recorders_wtv_is_read(upload):
    clip = upload(film(100, "wtv", "mpeg2video", rate=25))
    assert clip.numbers(num_frames=4) == [12, 37, 62, 87]
    assert (clip.probe().duration_s, clip.probe().warnings) == (4, ())


@pytest.mark.parametrize(
    "framing",
    [
        b"%(data)b",
        b"%(data)b\0\0\0",
        b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %(size)d\r\n\r\n%(data)b\r\n",
    ],
    ids=["bare", "padded", "multipart"],
)
def test_a_cameras_mjpeg_stream_is_read_at_an_assumed_rate(upload, framing):
    pictures = [encoded(numbered(number), "JPEG") for number in range(100)]
    clip = upload(b"".join(framing % {b"data": data, b"size": len(data)} for data in pictures))
    assert clip.numbers(num_frames=4) == [12, 37, 62, 87]
    assert clip.probe().duration_s == 4
    [warning] = clip.probe().warnings
    assert "25 frames a second are assumed" in warning


@pytest.mark.parametrize("rate", [10, 25, 30])
@pytest.mark.parametrize("container", ["vob", "mpeg"])
def test_a_program_stream_with_few_timestamps_has_its_true_length(upload, container, rate):
    clip = upload(film(100, container, rate=rate))
    assert clip.times(num_frames=-1) == pytest.approx(np.arange(100) / rate, abs=1e-3)
    assert clip.numbers(num_frames=4) == [12, 37, 62, 87]


def test_a_heic_sequence_gives_its_frames(upload):
    movie = film(8, "mp4", "libx265", options=HEVC)
    sequence = upload(movie[:8] + b"msf1" + movie[12:])
    assert sequence.numbers(kind="video", num_frames=-1) == list(range(8))


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mpegts", "libx264", {"x264-params": "tff=1", "qp": "10"}),
        ("mp4", "libx264", {"x264-params": "bff=1", "qp": "10"}),
        ("vob", "mpeg2video", {"flags": "+ildct+ilme", "qmax": "2"}),
    ],
)
def test_interlaced_video_is_not_combed(upload, container, codec, options):
    fields = np.zeros((64, 96, 3), np.uint8)
    fields[0::2, 16:32] = fields[1::2, 48:64] = 255  # A bar that moved between the two fields.
    fields[:, 80:] = colour = (30, 200, 60)
    clip = upload(film([Image.fromarray(fields)] * 10, container, codec, rate=25, options=options))
    assert clip.probe().conversions == ("deinterlace",)
    for picture in clip.pictures():
        assert picture.getpixel((88, 9)) == pytest.approx(colour, abs=5)
        rows = np.asarray(picture.convert("L"), int)
        assert abs(np.diff(rows, axis=0)).max() < 40 and rows.max() > 200


def tagged(**tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return prepare


def test_hlg_is_tone_mapped(upload):
    picture = Image.new("RGB", SIZE, (191, 191, 191))  # 75% of the signal is the reference white.
    clip = upload(film([picture], prepare=tagged(color_trc=18, color_primaries=9)))
    assert clip.picture().getpixel((9, 9)) == pytest.approx(WHITE, abs=5)
    assert "tone map" in clip.probe().conversions


def test_hlg_that_only_the_container_names_is_tone_mapped(upload):
    as_hlg = tagged(color_trc=18, color_primaries=9, colorspace=9)
    grey = [Image.new("RGB", SIZE, (160, 160, 160))]
    prores = upload(film(grey, "mov", "prores_ks", pix_fmt="yuv422p10le", prepare=as_hlg))
    h264 = upload(film(grey, prepare=as_hlg))
    assert "tone map" in prores.probe().conversions
    assert distance(prores.picture(), h264.picture()) < 2


def test_a_wide_gamut_is_converted_to_srgb(upload):
    in_display_p3 = Image.new("RGB", SIZE, (184, 56, 49))
    clip = upload(film([in_display_p3], prepare=tagged(color_trc=1, color_primaries=12)))
    assert clip.picture().getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=5)
    assert clip.probe().conversions == ("wide gamut",)


@pytest.mark.parametrize(
    ("size", "matrix"),
    [((1280, 720), "ITU709"), ((720, 1280), "ITU709"), ((720, 576), "ITU601")],
)
def test_an_untagged_video_has_the_matrix_that_its_size_suggests(upload, size, matrix):
    colour = (30, 200, 60)
    frame = av.VideoFrame.from_image(Image.new("RGB", size, colour))
    planes = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=1).to_ndarray()
    clip = upload(b"YUV4MPEG2 W%d H%d F25:1\nFRAME\n%b" % (*size, planes.tobytes()))
    assert clip.picture().getpixel((9, 9)) == pytest.approx(colour, abs=3)
    assert bool(clip.probe().conversions) == (matrix == "ITU709")


def with_clean_aperture(data, width, height, right, down):
    """Puts a clap box in an MP4's sample entry. Its centre is moved `right` and `down`."""
    clap = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    data, at = bytearray(data), data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, at)
        size = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (size + len(clap)).to_bytes(4)
    data[at - 4 + size : at - 4 + size] = clap
    return bytes(data)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_containers_crop_is_applied_before_the_rotation(upload, container):
    stored = Image.new("RGB", (128, 80))
    stored.paste(numbered(5), (24, 4))
    data = film([stored], prepare=lambda stream: stream.set_display_rotation(90))
    data = with_clean_aperture(data, 96, 64, right=8, down=-4)
    if container == "matroska":
        data = remuxed(data, container, list)
    assert distance(upload(data).picture(), numbered(5).rotate(90, expand=True)) < 8
    assert upload(data).probe().conversions == ("crop",)
