"""Draws PDFs and TIFFs of several pages."""

from tests.support.media.drawing import encoded


def document(pictures, format_name="PDF", **options):
    """At 150 dpi, each pixel of a picture is one pixel of its rendered page."""
    first, *others = (picture.copy() for picture in pictures)  # Saving leaves options on each.
    return encoded(
        first, format_name, save_all=True, append_images=others, dpi=(150, 150), **options
    )


def written_pdf(*pages, catalog="", others=(), trailer=""):
    """Each page is its dictionary's entries. The `others` are objects 3, 4 and so on."""
    first = 3 + len(others)
    kids = " ".join(f"{first + index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        *others,
        *("null" if page is None else f"<</Type/Page/Parent 2 0 R{page}>>" for page in pages),
    ]
    text, index = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n"
    return f"{text}{index}{ending}%%EOF\n".encode()


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"
