"""Stills in other colour spaces. The expected values come from the standards' own formulas."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.media.drawing import WHITE, distance, encoded, numbered, with_png_chunk

COLOURS = np.array([(200, 40, 40), (40, 160, 60), (50, 70, 200), (220, 170, 140), (128, 128, 128)])
LINEAR = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
SRGB_TO_XYZ = np.array(
    [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]
)
PROPHOTO_TO_XYZ = np.array([[0.7977, 0.1352, 0.0313], [0.288, 0.7119, 0.0001], [0, 0, 0.8249]])
SRGB_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
SRGB_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def patches(levels):
    """A patch of 32x64 pixels for each colour. The levels are from 0 to 1."""
    row = (255 * np.asarray(levels)).round().astype(np.uint8)[None]
    return Image.fromarray(row.repeat(64, 0).repeat(32, 1))


def error_of(picture, expected=COLOURS):
    return np.abs(np.asarray(picture, int)[32, 16::32] - expected).max()


def profile(space, tags, connection=b"XYZ ", device=b"mntr"):
    index, start = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, body in tags.items():
        index += struct.pack(">4sII", name, start, len(body))
        start += len(body)
    header = struct.pack(">I4xB3x4s4s4s12x4s", start, 2, device, space, connection, b"acsp")
    return header.ljust(128, b"\0") + index + b"".join(tags.values())


def curve(gamma):
    return struct.pack(">4s4xIH2x", b"curv", 1, round(256 * gamma))


def prophoto(padding=0):
    tags = {b"cprt": b"text" + bytes(8 + padding)}
    for channel, xyz in zip((b"r", b"g", b"b"), PROPHOTO_TO_XYZ.T, strict=True):
        tags[channel + b"XYZ"] = struct.pack(">4s4x3i", b"XYZ ", *(65536 * xyz).astype(int))
        tags[channel + b"TRC"] = curve(1.8)
    return profile(b"RGB ", tags)


def grey_press():
    """A CMYK profile in which all inks together print black, and fewer print an L* of 50."""
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    table = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 14 + bytes([0, 128, 128])
    lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + table + ramp * 3
    return profile(b"CMYK", {b"A2B0": lut}, b"Lab ", b"prtr")


IN_PROPHOTO = patches((LINEAR @ (np.linalg.inv(PROPHOTO_TO_XYZ) @ SRGB_TO_XYZ).T) ** (1 / 1.8))


def tagged(picture, format_name, primaries, transfer):
    if format_name == "PNG":
        return with_png_chunk(encoded(picture, "PNG"), b"cICP", bytes([primaries, transfer, 0, 1]))
    data = encoded(picture, format_name, quality=100, save_nclx_profile=True, matrix_coefficients=6)
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_profile_is_converted_to_srgb(upload, format_name):
    data = encoded(IN_PROPHOTO, format_name, icc_profile=prophoto())
    stored = np.asarray(Image.open(io.BytesIO(data)))[32, 16::32] / 255  # After lossy coding.
    linear = stored**1.8 @ (np.linalg.inv(SRGB_TO_XYZ) @ PROPHOTO_TO_XYZ).T
    image = upload(data)
    assert error_of(image.picture(), 255 * (1.055 * linear ** (1 / 2.4) - 0.055)) <= 2
    assert image.probe().conversions and not image.probe().warnings


def test_a_profile_of_megabytes_is_read(upload):
    assert (
        error_of(upload(encoded(IN_PROPHOTO, "PNG", icc_profile=prophoto(2 << 20))).picture()) <= 3
    )


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_profile_converts_the_picture_and_not_the_background(upload, mode):
    picture = IN_PROPHOTO.convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 0, 32, 64))
    data = encoded(picture.quantize() if mode == "P" else picture, "PNG", icc_profile=prophoto())
    shown = upload(data).picture(background=(0, 99, 0))
    assert error_of(shown, [(0, 99, 0), *COLOURS[1:]]) <= 3


def test_each_frame_of_an_animation_or_a_list_is_converted(upload):
    options = {"icc_profile": prophoto(), "save_all": True, "duration": 500}
    animation = encoded(IN_PROPHOTO.rotate(180), "PNG", append_images=[IN_PROPHOTO], **options)
    frames = [encoded(patches(COLOURS / 255), "PNG"), encoded(IN_PROPHOTO, "PNG", **options)]
    for video in (upload(animation), upload(frames)):
        assert error_of(video.pictures()[-1]) <= 3 and video.probe().conversions


@pytest.mark.parametrize(("mode", "level"), [("L", 128), ("LA", (128, 255)), ("I;16", 0x8080)])
def test_a_grey_profile_is_converted(upload, mode, level):
    linear = profile(b"GRAY", {b"kTRC": curve(1)})
    data = encoded(Image.new(mode, (2, 2), level), "PNG", icc_profile=linear)
    assert upload(data).picture().getpixel((0, 0)) == (188, 188, 188)


@pytest.mark.parametrize("format_name", ["JPEG", "TIFF"])
def test_a_cmyk_profile_is_converted(upload, format_name):
    inks = Image.new("CMYK", (64, 64))
    inks.paste((255, 0, 0, 0), (32, 0, 64, 64))
    picture = upload(encoded(inks, format_name, icc_profile=grey_press())).picture()
    assert error_of(picture, [WHITE, (119, 119, 119)]) <= 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_srgb_changes_neither_the_pixels_nor_the_handles(upload, mode):
    picture = numbered().convert(mode)
    for data in (
        encoded(picture, "PNG", icc_profile=SRGB),
        tagged(picture, "PNG", 1, 13),
        with_png_chunk(encoded(picture, "PNG"), b"gAMA", (45455).to_bytes(4)),
    ):
        assert distance(upload(data).picture(), picture.convert("RGB")) == 0
        assert upload(data).probe().conversions == upload(data).probe().warnings == ()


def test_colours_that_cannot_be_used_get_a_warning(upload):
    plain = encoded(numbered(), "PNG")
    for data in (
        encoded(numbered(), "PNG", icc_profile=b"rubbish"),
        encoded(numbered(), "PNG", icc_profile=prophoto()[:200]),
        encoded(numbered(), "PNG", icc_profile=grey_press()),
        with_png_chunk(plain, b"iCCP", b"name\0\0not deflated"),
        with_png_chunk(with_png_chunk(plain, b"cHRM", bytes(32)), b"gAMA", (45455).to_bytes(4)),
        tagged(numbered(), "PNG", 99, 13),
    ):
        assert distance(upload(data).picture(), numbered()) == 0
        probed = upload(data).probe()
        assert "taken as sRGB" in probed.warnings[0] and not probed.conversions


@pytest.mark.parametrize("format_name", ["PNG", "AVIF", "HEIF"])
def test_display_p3_by_its_code_points_is_converted(upload, format_name):
    stored = patches(1.055 * (LINEAR @ SRGB_TO_P3.T) ** (1 / 2.4) - 0.055)
    assert error_of(stored) > 30
    assert error_of(upload(tagged(stored, format_name, 12, 13)).picture()) <= 6


def test_a_pngs_gamma_is_converted(upload):
    data = with_png_chunk(encoded(patches(LINEAR), "PNG"), b"gAMA", (100_000).to_bytes(4))
    assert error_of(upload(data).picture()) <= 3


def in_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def in_hlg(nits):
    shown = nits / 1000
    scene = shown * (shown @ [0.2627, 0.678, 0.0593])[:, None] ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.slow  # FFmpeg takes seconds to prepare each mapping.
@pytest.mark.parametrize("format_name", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(("transfer", "encode"), [(16, in_pq), (18, in_hlg)])
def test_hdr_is_tone_mapped(upload, format_name, transfer, encode):
    stored = patches(encode(203 * LINEAR @ SRGB_TO_BT2020.T))
    image = upload(tagged(stored, format_name, 9, transfer))
    assert error_of(stored) > 40 and error_of(image.picture()) <= 25  # As close as HDR10 video is.
    assert image.probe().conversions
