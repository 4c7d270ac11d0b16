"""The chat page: documents, damaged files and files that cannot be read."""

import re

from playwright.sync_api import expect

from tests.gateway.api.page.samples import PICTURE, file_part
from tests.support.media.damaging import zeroed
from tests.support.media.documents import document
from tests.support.media.drawing import film
from tests.support.messages import scene, user


def test_a_pdf_is_attached_with_a_link_a_choice_of_pages_and_their_cost(visitor, server):
    visitor.open(server)
    visitor.choose("report.pdf", document([scene(n) for n in range(3)]), "application/pdf")
    whole = visitor.cost()
    expect(visitor.cards).to_contain_text("3 pages")
    expect(visitor.cards.get_by_role("link", name="Open report.pdf")).to_be_visible()
    visitor.cards.get_by_label("Pages").fill("2")
    expect(visitor.cards).to_contain_text("1 of 3 pages")
    assert visitor.cost() < whole / 2
    expect(visitor.ask("Why?").locator(".seen")).to_contain_text(re.compile("1 of 3 pages.*Page 2"))
    assert visitor.chats == [[user(file_part(*visitor.uploaded_ids(), pages="2"), "Why?")]]
    visitor.assert_no_error_anywhere()


def test_a_damaged_files_warnings_are_shown_under_the_answer(visitor, server):
    visitor.open(server)
    visitor.choose("bad.mp4", zeroed(film(20), [14]))
    warning = visitor.ask("What is this?").locator(".seen .warning")
    expect(warning).to_contain_text("Warning: The video is damaged from")


def test_each_file_that_cannot_be_read_is_marked_and_no_other(visitor, server):
    visitor.open(server)
    visitor.choose("my_notes.txt", b"Some notes.", "text/plain")
    visitor.choose("image.png", PICTURE)
    visitor.choose("image.png", PICTURE[:40])
    states = [re.compile(text) for text in ("Remove it", "tokens", "Remove it")]
    expect(visitor.cards.locator(".state")).to_have_text(states)

    visitor.send("What is this?")
    visitor.eventually(lambda: visitor.chats)
    expect(visitor.box).to_have_value("What is this?")
    expect(visitor.notice).to_contain_text("my_notes.txt: The file is")
    expect(visitor.cards.locator(".state")).to_have_text(states)
    for at in (2, 0):
        visitor.cards.nth(at).get_by_role("button", name="Remove").click()
    expect(visitor.ask("What is this?").locator(".seen")).to_have_count(1)
    expect(visitor.notice).to_be_empty()
