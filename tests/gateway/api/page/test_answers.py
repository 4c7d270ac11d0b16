"""How the chat page shows an answer: Markdown, reasoning and inert markup."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.api.page.samples import PICTURE
from tests.gateway.api.page.visitor import (
    CHAT,
    MARKDOWN,
    delta,
)
from tests.support.messages import assistant, user
from tests.support.models.thinking_model import ANSWER, THOUGHT

MARKUP = "<img src=x onerror=alert(1)><i>hi"


def test_broken_answers_say_so_and_markup_stays_text(visitor, server):
    page = visitor.page
    visitor.open(server)
    visitor.choose(MARKUP, b"not a picture")
    expect(visitor.notice).to_contain_text(re.compile(f"cannot be read.*{re.escape(MARKUP)}"))
    expect(visitor.cards).to_contain_text(MARKUP)
    expect(page.locator("i, [onerror]")).to_have_count(0)
    visitor.button(f"Remove {MARKUP}").click()
    visitor.eventually(lambda: not visitor.is_stored(visitor.uploaded_ids()[0]))

    page.route(f"**{CHAT}", lambda route: route.abort(), times=1)
    visitor.choose(MARKUP, PICTURE)
    visitor.send(MARKUP)
    expect(visitor.notice).to_contain_text("cannot be reached")
    expect(visitor.box).to_have_value(MARKUP)
    turn = visitor.ask(MARKUP)
    for place in (".question > p", "figcaption", ".seen"):
        expect(turn.locator(place)).to_contain_text(MARKUP)

    visitor.answer_next_with(delta(MARKUP), {"error": {"code": "internal", "message": MARKUP}})
    failed = visitor.ask("Again.")
    assert visitor.copied(failed) == MARKUP
    expect(failed.locator(".note")).to_contain_text(f"unfinished. Something went wrong. {MARKUP}")
    expect(page.locator("i, [onerror]")).to_have_count(0)

    visitor.answer_next_with(delta("Half of"))
    expect(visitor.ask("More.").locator(".note")).to_contain_text("The connection was lost.")


@pytest.mark.slow
def test_reasoning_is_folded_away_and_left_out_of_the_history(visitor, thinker):
    visitor.open(thinker)
    visitor.added_fields = {}
    turn = visitor.ask("Why?")
    assert visitor.copied(turn) == ANSWER
    expect(turn.locator(".usage")).to_contain_text("10 reasoning tokens")
    expect(turn.get_by_text(THOUGHT)).to_be_hidden()
    turn.get_by_text("Reasoning", exact=True).click()
    expect(turn.get_by_text(THOUGHT)).to_be_visible()

    visitor.added_fields = {"max_tokens": 5}
    turn = visitor.ask("And?")
    assert visitor.chats[-1] == [user("Why?"), assistant(ANSWER), user("And?")]
    expect(turn.locator(".note")).to_contain_text("There is no answer")
    expect(turn.locator(".reasoning p")).to_be_visible()
    visitor.assert_no_error_anywhere()


def test_markdown_is_rendered_as_it_streams_and_can_be_copied(visitor, server):
    code = "if a < b:\n\n    print('**&amp;**')"
    pieces = [
        "# Plan\n\n1. **Boil",
        "** it\n\n2",
        f". Wait\n\n```python\n{code}",
        "\n```\n\n| a | b |\n",
        "|---|--:|\n| `1` | 2 |\n\nOne\ntwo",
    ]
    visitor.open(server)
    turn, feed = visitor.ask_and_feed("How?")
    feed(pieces[0])
    heading = turn.get_by_role("heading", name="Plan").element_handle()
    for piece in pieces[1:]:
        feed(piece)
    feed("", "stop")
    answer = visitor.ended(turn).locator(".answer")

    assert heading.evaluate("node => node.isConnected"), "or a selection would be lost"
    expect(answer.locator("> div")).to_have_count(5)
    expect(answer.locator("ol > li")).to_have_text(["Boil it", "Wait"])
    expect(answer.locator("strong")).to_have_text("Boil")
    expect(answer.get_by_role("cell").last).to_have_css("text-align", "right")
    assert answer.locator("p").last.inner_text() == "One\ntwo"
    assert visitor.copied(turn) == "".join(pieces)
    # As over plain HTTP to another host.
    visitor.page.evaluate("navigator.clipboard.writeText = undefined")
    answer.get_by_role("button", name="Copy code").click()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == code
    visitor.assert_no_error_anywhere()

    visitor.page.route(f"**{MARKDOWN}", lambda route: route.abort())
    visitor.answer_next_with(delta(f"**a**\n\n{MARKUP}", "stop"))
    assert visitor.ask("More.").locator(".answer").inner_text() == f"**a**\n\n{MARKUP}"


def test_a_models_html_links_and_images_stay_text_at_every_moment(visitor, server):
    lines = [
        MARKUP,
        "<script>alert(1)</script>",
        "[a](javascript:alert(1)) [b](/health) <http://127.0.0.1/>",
        "![c](/health)",
        "[d]: /health",
    ]
    visitor.open(server)
    turn, feed = visitor.ask_and_feed("Show me.")
    for line in lines:
        for piece in (line[:-3], f"{line[-3:]}\n\n"):
            feed(piece)
            expect(turn.locator(".answer :not(div, p)")).to_have_count(0)
    expect(turn.locator(".answer p")).to_have_text(lines)
    feed('```"><img/src=x>\n', "stop")
    expect(turn.locator(".answer pre")).to_be_attached()
    expect(turn.locator("img")).to_have_count(0)
    visitor.assert_no_error_anywhere()
