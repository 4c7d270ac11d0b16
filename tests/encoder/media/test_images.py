import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from tandem_core.errors import InvalidMedia, MediaTooLarge
from tandem_encoder.media import pixels
from tests.support.media.drawing import (
    SIZE,
    WHITE,
    distance,
    encoded,
    film,
    numbered,
    png_chunk,
    with_png_chunk,
)

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"]
TEAL = (0, 128, 128)


def with_chunk(name, body):
    return with_png_chunk(encoded(numbered(5), "PNG"), name, body)


def two_pixel_png(depth, colour_type, row, transparent):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        [
            png_chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)),
            png_chunk(b"tRNS", transparent),
            png_chunk(b"IDAT", zlib.compress(b"\0" + row)),
            png_chunk(b"IEND", b""),
        ]
    )


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def stored_for(orientation):
    """The pixels that a camera would store. Each orientation is its own inverse, except 6 and 8."""
    picture = numbered(5)
    picture.info["exif"] = exif_with({6: 8, 8: 6}.get(orientation, orientation))
    return Image.fromarray(np.asarray(ImageOps.exif_transpose(picture)))


@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format_is_told_by_its_bytes_and_has_pillows_pixels(upload, format_name):
    data = encoded(numbered(5), format_name)
    image = upload(data)
    probed = image.probe()
    assert (probed.kind, probed.duration_s, len(probed.frames)) == ("image", None, 1)
    assert probed.warnings == probed.conversions == ()
    assert distance(image.picture(), Image.open(io.BytesIO(data)).convert("RGB")) == 0


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF"])
def test_a_probe_decodes_no_pixels(upload, format_name, monkeypatch):
    data = encoded(numbered(), format_name)
    monkeypatch.setattr(type(Image.open(io.BytesIO(data))), "load", pytest.fail)
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    assert upload(data).probe().width == SIZE[0]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_photo_is_upright_however_the_camera_was_held(upload, format_name, orientation):
    data = encoded(stored_for(orientation), format_name, exif=exif_with(orientation))
    assert distance(upload(data).picture(), numbered(5)) < 8


def test_orientation_is_found_after_a_pngs_pixels(upload):
    data = encoded(stored_for(6), "PNG")
    data = data[:-12] + png_chunk(b"eXIf", exif_with(6).removeprefix(b"Exif\0\0")) + data[-12:]
    assert distance(upload(data).picture(), numbered(5)) == 0


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish", exif_with(0), exif_with(6)[:16]])
def test_broken_metadata_does_not_cost_the_picture(upload, format_name, exif):
    assert distance(upload(encoded(numbered(), format_name, exif=exif)).picture(), numbered()) < 8


@pytest.mark.parametrize("format_name", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF"])
@pytest.mark.parametrize("background", [WHITE, TEAL])
def test_what_is_transparent_shows_the_background(upload, format_name, background):
    cut_out, expected = numbered().convert("RGBA"), numbered()
    cut_out.paste((0, 0, 0, 0), (0, 0, 48, 64))
    expected.paste(background, (0, 0, 48, 64))
    assert (
        distance(upload(encoded(cut_out, format_name)).picture(background=background), expected) < 8
    )


@pytest.mark.parametrize(
    ("mode", "format_name"), [("RGBA", "PNG"), ("LA", "PNG"), ("LA", "TIFF"), ("PA", "TIFF")]
)
def test_half_transparent_black_is_grey(upload, mode, format_name):
    veil = Image.new("RGBA", (2, 2), (0, 0, 0, 128)).convert(mode)
    assert upload(encoded(veil, format_name)).picture().getpixel((0, 0)) == (127, 127, 127)


def test_a_palette_can_have_an_alpha_for_each_colour(upload):
    picture = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    picture.putpalette([0] * 9)
    data = encoded(picture, "PNG", transparency=bytes([0, 128, 255]))
    assert np.asarray(upload(data).picture())[0, :, 0].tolist() == [255, 127, 0]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (1, 0, b"\x80", b"\0\1"),
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x50", b"\0\5"),
        (8, 0, b"\x50\0", b"\0\x50"),
        (16, 0, b"\x50\x07\0\0", b"\x50\x07"),
        (8, 2, b"\1\2\3\0\0\0", b"\0\1\0\2\0\3"),
        (16, 2, b"\x10\1\x20\2\x30\3" + bytes(6), b"\x10\1\x20\2\x30\3"),
    ],
)
def test_a_png_can_name_one_transparent_colour(upload, depth, colour_type, row, transparent):
    picture = upload(two_pixel_png(depth, colour_type, row, transparent)).picture(background=TEAL)
    assert [picture.getpixel((x, 0)) for x in (0, 1)] == [TEAL, (0, 0, 0)]


@pytest.mark.parametrize(
    ("mode", "format_name"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("LAB", "TIFF"), ("P", "BMP")],
)
def test_other_colour_models_keep_their_colours(upload, mode, format_name):
    stored = numbered().quantize() if mode == "P" else numbered().convert(mode)
    assert distance(upload(encoded(stored, format_name)).picture(), numbered()) < 8


@pytest.mark.parametrize(
    ("dtype", "black", "white", "format_name"),
    [
        ("<u2", 0, 65535, "PNG"),
        ("<u2", 0, 65535, "TIFF"),
        (">u2", 0, 65535, "TIFF"),
        ("i4", 0, 65535, "TIFF"),
        ("i4", 0, 2**30, "TIFF"),
        ("f4", 0, 1, "TIFF"),
        ("f4", 0, 255, "TIFF"),
        ("f4", -1000, 3000, "TIFF"),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(upload, dtype, black, white, format_name):
    samples = np.linspace(black, white, 6).astype(dtype)[None]
    picture = upload(encoded(Image.fromarray(samples), format_name)).picture()
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 51, 102, 153, 204, 255]


def test_missing_float_samples_do_not_spoil_the_rest(upload):
    samples = np.array([[np.nan, 0.2, np.inf]], np.float32)
    picture = upload(encoded(Image.fromarray(samples), "TIFF")).picture()
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 51, 255]


def test_a_10_bit_heic_keeps_its_greys(upload):
    grey = Image.fromarray(np.full((64, 64), 0x4000, np.uint16))
    assert upload(encoded(grey, "HEIF", quality=-1)).picture().getpixel((9, 9)) == (64, 64, 64)


@pytest.mark.parametrize("size", [(1, 1), (3, 9000), (8000, 6000)])
def test_any_size_is_read_as_it_is(upload, size):
    assert upload(encoded(Image.new("L", size), "JPEG")).picture().size == size


@pytest.mark.parametrize(
    ("format_name", "kind", "warning"),
    [
        ("MPO", None, "holds 2 pictures"),
        ("HEIF", None, "holds 2 pictures"),
        ("TIFF", "video", "first of 2 pages"),
        *((name, "image", "first frame") for name in ("GIF", "PNG", "WEBP", "AVIF")),
    ],
)
def test_pictures_that_are_left_out_get_a_warning(upload, format_name, kind, warning):
    data = encoded(numbered(1), format_name, save_all=True, append_images=[numbered(2)])
    assert upload(data).numbers(kind=kind) == [1]
    [given] = upload(data).probe(kind=kind).warnings
    assert warning in given
    assert upload([encoded(numbered(), "PNG"), data]).probe().warnings == (f"Frame 2: {given}",)


def test_joined_jpegs_and_a_motion_photos_video_get_a_warning(upload):
    photo = encoded(numbered(), "JPEG")
    assert "holds 2 pictures" in upload(photo * 2).probe(kind="image").warnings[0]
    for still in (photo, encoded(numbered(), "HEIF")):
        assert "motion photo" in upload(still + film(2)).probe().warnings[0]


def test_a_phones_gain_map_is_no_further_picture(upload):
    gain_map = numbered().convert("L")
    data = encoded(numbered(), "MPO", save_all=True, append_images=[gain_map])
    assert upload(data).probe().warnings == ()


@pytest.mark.parametrize("format_name", ["TIFF", "PNG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [((204, 98), (96, 133)), ((100, 200), (192, 64)), ((72, 71), SIZE), ((300, 1), SIZE)],
)
def test_pixels_are_made_square_unless_the_resolution_is_nonsense(upload, format_name, dpi, size):
    fax = upload(encoded(numbered(5), format_name, dpi=dpi))
    assert (fax.picture().size, fax.numbers()) == (size, [5])
    assert bool(fax.probe().conversions) == (size != SIZE)


@pytest.mark.parametrize("format_name", ["TIFF", "PNG"])
def test_pixels_are_made_square_before_the_picture_is_turned(upload, format_name):
    data = encoded(stored_for(6), format_name, exif=exif_with(6), dpi=(200, 100))
    assert distance(upload(data).picture(), numbered(5, (192, 64))) < 8


def test_a_gif_and_a_heic_can_give_the_shape_of_a_pixel(upload):
    gif = encoded(numbered(), "GIF")
    assert upload(gif[:12] + bytes([2 * 64 - 15]) + gif[13:]).picture().size == (192, 64)
    # Older pillow-heif cannot write a pasp box, so it takes the place of a box of the same length.
    depths, aspect = b"pixi\0\0\0\0\3\x08\x08\x08", b"pasp\0\0\0\2\0\0\0\1"
    heic = encoded(numbered(), "HEIF").replace(depths, aspect)
    assert upload(heic).picture().size == (192, 64)


def test_a_pixel_shape_with_no_unit_gets_a_warning(upload):
    probed = upload(with_chunk(b"pHYs", struct.pack(">IIB", 4, 3, 0))).probe()
    assert (probed.width, probed.height) == SIZE and "taken as square" in probed.warnings[0]


def test_a_jpeg_with_two_densities_keeps_its_shape_as_in_a_browser(upload):
    probed = upload(encoded(numbered(), "JPEG", dpi=(204, 98))).probe()
    assert ((probed.width, probed.height), probed.conversions) == (SIZE, ())
    assert "taken as square" in probed.warnings[0]


def test_a_png_may_have_megabytes_of_metadata_but_no_bomb(upload, monkeypatch):
    image = upload(with_chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(3_000_000))))
    assert (image.numbers(), image.probe().warnings) == ([5], ())
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2_000_000)
    with pytest.raises(MediaTooLarge, match="metadata is over the limit"):
        image.probe()


def test_a_png_with_damaged_metadata_is_read_with_a_warning(upload):
    image = upload(with_chunk(b"tEXt", b"Title\0Shapes").replace(b"Shapes", b"Shades"))
    assert image.numbers() == [5] and "metadata is damaged" in image.probe().warnings[0]


def grainy(mode="RGB"):
    """Its bytes are spread evenly over its rows."""
    noise = np.random.default_rng(0).integers(0, 256, (320, 96, 3), np.uint8)
    return Image.fromarray(noise).convert(mode)


@pytest.mark.parametrize("ending", [b"", bytes(999)])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_without_its_end_marker_has_all_its_pixels(upload, progressive, ending):
    data = encoded(numbered(5), "JPEG", progressive=progressive)
    image = upload(data[:-2] + ending)
    assert distance(image.picture(), upload(data).picture()) == 0
    assert "no end marker" in image.probe().warnings[0]


@pytest.mark.parametrize(
    ("format_name", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGB")]
)
def test_most_of_a_picture_is_read_with_a_warning_and_half_is_refused(upload, format_name, mode):
    thumbnail = b"Exif\0\0" + encoded(numbered(), "JPEG")
    data = encoded(grainy(mode), format_name, **{"exif": thumbnail} if mode == "L" else {})
    most, top = upload(data[: len(data) * 9 // 10]), (0, 0, 96, 240)
    assert distance(most.picture().crop(top), upload(data).picture().crop(top)) == 0
    [warning] = most.probe().warnings
    assert 5 <= int(re.search(r"About (\d+)%", warning)[1]) <= 15
    with pytest.raises(InvalidMedia, match=r"truncated.* about [45]\d%"):
        upload(data[: len(data) // 2]).probe()


@pytest.mark.parametrize(
    ("format_name", "options", "kept"),
    [
        ("BMP", {}, (0, 60, 96, 300)),  # Its rows go from the bottom up.
        ("TIFF", {}, (0, 0, 96, 240)),
        ("TIFF", {"tiffinfo": {274: 6, 278: 16}}, (80, 0, 300, 96)),  # Turned, and in strips.
    ],
)
def test_most_of_an_uncompressed_picture_is_read(upload, format_name, options, kept):
    data = encoded(grainy(), format_name, **options)
    most = upload(data[: len(data) * 9 // 10])
    assert most.probe().warnings == (f"The {format_name} is truncated. About 10% of it is lost.",)
    assert distance(most.picture().crop(kept), upload(data).picture().crop(kept)) == 0
    with pytest.raises(InvalidMedia, match=r"truncated.* about [45]\d%"):
        upload(data[: len(data) // 2]).probe()


@pytest.mark.parametrize(
    ("format_name", "options"),
    [
        *((name, {}) for name in ("WEBP", "HEIF", "AVIF")),
        ("WEBP", {"lossless": True}),
        ("GIF", {"interlace": False}),
        ("GIF", {"interlace": True, "transparency": 7}),
    ],
)
def test_a_still_that_lacks_its_last_bytes_is_read_with_a_warning(upload, format_name, options):
    data, top = encoded(grainy(), format_name, **options), (0, 0, 96, 240)
    whole = upload(data).picture()
    for missing in (6, 300):
        most = upload(data[:-missing])
        assert distance(most.picture().crop(top), whole.crop(top)) == 0
        for kind in (None, "image"):
            [warning] = most.probe(kind=kind).warnings
            assert "is truncated" in warning
    with pytest.raises(InvalidMedia, match="truncated"):
        upload(data[: len(data) // 2]).probe()


def on_grey():
    picture = Image.new("RGB", (640, 960), (128, 128, 128))
    picture.paste(grainy())
    return picture


def test_a_grey_background_is_not_taken_for_the_lost_part_of_a_jpeg(upload):
    data = encoded(on_grey(), "JPEG")
    assert distance(upload(data[:-2]).picture(), upload(data).picture()) == 0
    assert "no end marker" in upload(data[:-2]).probe().warnings[0]


@pytest.mark.parametrize(
    ("damage", "progressive"), [(bytes(64), False), (b"\xff\x51", False), (b"\xff\x51", True)]
)
def test_damage_inside_a_jpeg_gets_a_warning(upload, damage, progressive):
    data = encoded(grainy(), "JPEG", progressive=progressive, quality=95)
    at = len(data) - 2000
    [warning] = upload(data[:at] + damage + data[at + len(damage) :]).probe().warnings
    assert f"damaged at byte {at:,}" in warning


def test_zeros_and_markers_that_belong_in_a_jpeg_get_no_warning(upload):
    tall = Image.new("RGB", (1024, 2048))
    tall.paste(grainy(), (0, 1700))
    flat, plain = encoded(tall, "JPEG", optimize=True), encoded(grainy(), "JPEG")
    assert bytes(512) in flat
    for data in (
        flat,
        encoded(tall, "JPEG", progressive=True),
        encoded(grainy(), "JPEG", restart_marker_rows=1, comment=b"\xff\xda\0\2\xff\x51"),
        plain[:-2] + bytes(600) + plain[-2:],
        plain + b"\xff\xda\0\2\xff\x51",
    ):
        assert upload(data).probe().warnings == ()


def test_joined_pngs_get_a_warning(upload):
    assert "holds 3 pictures" in upload(encoded(numbered(), "PNG") * 3).probe().warnings[0]


def test_a_progressive_jpeg_needs_its_last_scan(upload):
    data = encoded(grainy(), "JPEG", progressive=True)
    assert "detail may be lost" in upload(data[: len(data) * 9 // 10]).probe().warnings[0]
    with pytest.raises(InvalidMedia, match="truncated"):
        upload(data[: len(data) // 2]).probe()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "CMYK", "P", "I;16", "F"])
def test_a_large_picture_is_converted_in_bands_to_the_same_pixels(upload, monkeypatch, mode):
    picture = grainy(mode if mode != "I;16" else "L").convert(mode)
    if "A" in mode:
        picture.putalpha(grainy("L").rotate(180))
    image = upload(encoded(picture, "TIFF" if mode in ("CMYK", "F") else "PNG"))
    whole = image.picture(background=TEAL)
    monkeypatch.setattr(pixels, "_LARGE_PIXELS", 1000)
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 700)
    assert distance(image.picture(background=TEAL), whole) == 0


def test_a_large_transparent_picture_is_never_copied_whole(upload):
    image = upload(
        encoded(Image.new("RGBA", (4200, 4200), (0, 0, 0, 128)), "PNG", compress_level=1)
    )
    probed, sizes, new = image.probe(), [], Image.Image._new
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image.Image, "_new", lambda self, im: sizes.append(im.size) or new(self, im))
        [picture] = image.read(probed)
    assert picture.getpixel((4199, 4199)) == (127, 127, 127)
    # The one new image of that size is the RGB view of the decoded one.
    assert sizes.count((4200, 4200)) == 1 and picture.readonly


def test_a_heic_burst_shows_its_main_picture(upload):
    data = encoded(numbered(1), "HEIF", save_all=True, append_images=[numbered(2)], primary_index=1)
    assert upload(data).numbers() == [2]


@pytest.mark.parametrize("format_name", ["JPEG", "HEIF", "PNG"])
def test_data_that_a_phone_appends_is_ignored(upload, format_name):
    assert upload(encoded(numbered(7), format_name) + b"MotionPhoto_Data" * 9).numbers() == [7]


def test_a_still_sent_as_a_video_has_one_frame(upload):
    image = upload(encoded(numbered(7), "PNG"))
    assert image.probe(kind="video").kind == "video"
    assert image.numbers(kind="video", num_frames=8) == [7]
