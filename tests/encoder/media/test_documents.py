import io
import random

import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from tandem_core.api import pages
from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge, TandemError
from tandem_encoder.media.image.icc import SRGB_CHROMATICITIES, matrix_profile
from tandem_encoder.media.types import MediaLimits
from tests.support.media.documents import document, stream, written_pdf
from tests.support.media.drawing import SIZE, WHITE, distance, encoded, film, number_on, numbered

SIZES = [SIZE, (64, 200), (300, 100), SIZE]
PICTURES = [numbered(number, size) for number, size in enumerate(SIZES, 1)]
BOX = "/MediaBox[0 0 96 48]"  # 200x100 pixels.
RED = (255, 0, 0)
both_formats = pytest.mark.parametrize("format_name", ["PDF", "TIFF"])


def tiff_of(*pages):
    """Each page is a picture and the options to save it with."""
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        for picture, options in pages:
            picture.save(writer, "TIFF", **options)
            writer.newFrame()
    return buffer.getvalue()


@both_formats
def test_every_page_is_a_picture_of_its_own_size(upload, format_name):
    file = upload(document(PICTURES, format_name))
    assert all(distance(*pair) < 8 for pair in zip(file.pages(), PICTURES, strict=True))
    probes = file.probe_pages()
    assert [(each.page, each.page_count, each.warnings) for each in probes] == [
        (number, 4, ()) for number in (1, 2, 3, 4)
    ]


@both_formats
@pytest.mark.parametrize(
    ("wanted", "numbers"),
    [("2", [2]), ("1-2,4", [1, 2, 4]), ("3-", [3, 4]), (" 4, 1 \u2013 3, 2", [1, 2, 3, 4])],
)
def test_pages_are_taken_once_in_the_documents_order(upload, format_name, wanted, numbers):
    file = upload(document(PICTURES, format_name))
    assert [number_on(page) for page in file.pages(wanted)] == numbers
    assert pages.chosen(pages.as_text(numbers), 4) == numbers


@pytest.mark.parametrize(
    "wanted", ["", "0", "3-1", "-2", "1,,2", "1-2-3", "one", "1 2", "1.5", "9" * 99, "1," * 9999]
)
def test_pages_that_cannot_be_understood_are_refused(wanted):
    with pytest.raises(InvalidRequest, match=r"pages (must be|has)"):
        pages.ranges_of(wanted)


@both_formats
@pytest.mark.parametrize("wanted", ["2", "1-999999999", "2-"])
def test_a_page_past_the_end_is_refused(upload, format_name, wanted):
    with pytest.raises(InvalidRequest, match="the document has 1"):
        upload(document(PICTURES[:1], format_name)).probe_pages(wanted)


@both_formats
def test_the_page_limit_counts_the_chosen_pages(upload, format_name):
    file, limits = upload(document(PICTURES, format_name)), MediaLimits(max_pages=3)
    with pytest.raises(MediaTooLarge, match=r"4 pages.*limit of 3.*--max-media-pages"):
        file.probe_pages(limits=limits)
    assert len(file.probe_pages("2-4", limits=limits)) == 3


def test_a_file_without_pages_says_that_the_option_is_not_used(upload):
    for data in (encoded(numbered(), "PNG"), film(2)):
        [probed] = upload(data).probe_pages("2")
        assert not probed.page and "pages is not used" in probed.warnings[0]


def test_a_tiff_of_one_page_is_an_ordinary_image(upload):
    file = upload(encoded(numbered(), "TIFF"))
    assert file.probe_pages() == [file.probe()]


def test_each_page_of_a_tiff_has_its_own_metadata_and_thumbnails_are_no_pages(upload):
    grey, thumbnail = Image.new("RGB", SIZE, (128,) * 3), {"tiffinfo": {254: 1}}
    file = upload(
        tiff_of(
            (numbered(9), thumbnail),
            (grey, {"icc_profile": matrix_profile(SRGB_CHROMATICITIES, 1.0)}),
            (grey, {}),
            (numbered(9), thumbnail),
            (numbered(3).convert("1"), {"compression": "group4", "dpi": (200, 100)}),
            (numbered(4).rotate(90, expand=True), {"tiffinfo": {274: 6}}),
            (
                grey,
                {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()},
            ),
        )
    )
    linear, plain, fax, turned, _ = file.pages()
    assert (linear.getpixel((0, 0)), plain.getpixel((0, 0))) == ((188,) * 3, (128,) * 3)
    assert (fax.size, distance(turned, numbered(4))) == ((96, 128), 0)
    assert file.probe_pages()[4].warnings[0].startswith("Page 5: The image's colour profile")


def test_a_tiff_that_is_cut_off_keeps_its_whole_pages(upload):
    data = document(PICTURES, "TIFF")
    in_last_page = upload(data[:-5000])
    assert [number_on(page) for page in in_last_page.pages()] == [1, 2, 3]
    assert "cannot be read: 4." in in_last_page.probe_pages()[0].warnings[0]
    with pytest.raises(InvalidMedia, match="cannot be read: 4"):
        in_last_page.probe_pages("4")
    assert "after page 2" in upload(data[:50_000]).probe_pages("1")[0].warnings[0]


def test_a_pdfs_lost_pages_get_a_warning_unless_they_are_most(upload):
    probes = upload(written_pdf(BOX, None, BOX)).probe_pages()
    assert [each.page for each in probes] == [1, 3] and "read: 2." in probes[0].warnings[0]
    with pytest.raises(InvalidMedia, match="cannot be read: 2-3"):
        upload(written_pdf(BOX, None, None)).probe_pages()


ENCRYPTED = f"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>"


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (written_pdf(BOX, trailer=ENCRYPTED), None, "encrypted"),
        (written_pdf(), None, "no pages"),
        (b"%PDF-1.7", "image", "truncated or damaged"),
        (written_pdf(BOX, BOX)[:150], None, "truncated or damaged"),
        (written_pdf(BOX, others=["<</Linearized 1/L 9000>>"])[:-7], None, "of 9,000 bytes"),
        (written_pdf(BOX), "video", "a PDF, not a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pdf_that_cannot_be_read_is_refused_with_the_cause(upload, data, kind, cause):
    with pytest.raises(InvalidMedia, match=cause):
        upload(data).probe_pages(kind=kind)


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (written_pdf(BOX)[:-7], "no end marker"),
        (written_pdf(BOX).replace(b"1.7\n", b"1.7\n%moved\n"), "was rebuilt"),
        (written_pdf(BOX, catalog="/NeedsRendering true/AcroForm<</XFA[]>>"), "XFA"),
        (written_pdf(BOX, catalog="/Names<</EmbeddedFiles<</Names[(a)<</F(a)>>]>>>>"), "attached"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_pdf_may_lose_gets_a_warning(upload, data, warning):
    [probed] = upload(data).probe_pages()
    assert len(probed.warnings) == 1 and warning in probed.warnings[0]


def test_a_pdf_may_begin_with_a_few_other_lines(upload):
    assert upload(b"\xef\xbb\xbf\r\n" + written_pdf(BOX)).pages()[0].size == (200, 100)


def test_a_page_is_cropped_and_rotated_on_white_paper(upload):
    corner = stream("1 0 0 rg 48 24 12 24 re f")  # The top left of what the crop box keeps.
    page = "/MediaBox[0 0 500 500]/CropBox[48 0 144 48]/Rotate 90/Contents 3 0 R"
    file = upload(written_pdf(page, others=[corner]))
    [picture] = file.read(file.probe_pages()[0], background=(0, 0, 0))
    assert picture.size == (100, 200)
    assert (picture.getpixel((90, 10)), picture.getpixel((10, 10))) == (RED, WHITE)


def test_annotations_and_filled_fields_are_drawn_and_no_script_runs(upload):
    def page_with(value, script=""):
        field = f"<</Subtype/Widget/FT/Tx/T(name)/V({value})/DA(/Helv 20 Tf 0 g)/Rect[0 0 60 48]>>"
        stamp = "<</Subtype/Square/Rect[70 0 96 48]/C[1 0 0]/IC[1 0 0]>>"
        catalog = f"/AcroForm<</Fields[3 0 R]/NeedAppearances true>>/OpenAction<<{script}>>"
        data = written_pdf(f"{BOX}/Annots[3 0 R {stamp}]", catalog=catalog, others=[field])
        return upload(data).pages()[0]

    empty, filled = page_with(""), page_with("Ada")
    assert (empty.getpixel((170, 50)), empty.getpixel((50, 50))) == (RED, WHITE)
    assert (np.asarray(filled)[:, :125] < 50).sum() > 500
    scripted = page_with("Ada", "/S/JavaScript/JS(this.getField('name').value = 'Eve')")
    assert distance(scripted, filled) == 0


@pytest.mark.parametrize(
    ("box", "limits", "size"),
    [
        ("612 792", MediaLimits(), (1275, 1650)),
        ("14400 14400", MediaLimits(), (4096, 4096)),
        ("612 792", MediaLimits(max_pixels=100_000), (277, 359)),
        ("612 792", MediaLimits(max_side=792), (612, 792)),
        ("0.1 9000000", MediaLimits(), (1, 16384)),
    ],
)
def test_a_page_is_drawn_at_150_dpi_within_the_limits(upload, box, limits, size):
    [probed] = upload(written_pdf(f"/MediaBox[0 0 {box}]")).probe_pages(limits=limits)
    assert (probed.width, probed.height) == size


@both_formats
def test_a_damaged_document_is_read_or_refused_but_raises_nothing_else(upload, format_name):
    intact = document([numbered(1, (8, 8))] * 3, format_name)
    draw, outcomes = random.Random(0), set()
    for _ in range(60):
        data = bytearray(intact)
        for _ in range(8):
            data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            outcomes.add(len(upload(data).pages(limits=MediaLimits(max_pixels=10**6))))
        except TandemError as error:
            assert "upload-" not in str(error)
    assert 3 in outcomes
