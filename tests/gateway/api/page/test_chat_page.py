"""The chat page in a real browser. One module, so that one browser serves every test."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.api.page.visitor import (
    CHAT,
    ENDLESS,
    FILES,
    MARKDOWN,
    TOKENIZE,
    delta,
    leading_number,
)
from tests.support.damaging import zeroed
from tests.support.documents import document
from tests.support.drawing import encoded, film
from tests.support.messages import assistant, clip, scene, user
from tests.support.models.thinking_model import ANSWER, THOUGHT

PICTURE = encoded(scene(), "PNG")
API_TERMS = re.compile("max_media_tokens|num_frames|start_s|max-model-len")
MARKUP = "<img src=x onerror=alert(1)><i>hi"


def file_part(file_id, **options):
    return {"type": "file", "file": {"file_id": file_id, **options}}


def prompt_tokens(turn):
    return leading_number(turn.locator(".usage dd"))


def stop(server):
    server.tiers[0].stop()


def start_again(server):
    server.tiers[0].start()
    server.wait_until_ready()


def test_reset_leaves_a_working_chat_and_no_error_whenever_it_is_pressed(visitor, server):
    visitor.open(server)
    reset = visitor.button("Reset")
    reset.click()

    visitor.choose("shapes.png", PICTURE)
    first_answer = visitor.copied(visitor.ask("图里是什么"))
    [first_id] = visitor.uploaded_ids()
    assert first_answer
    assert visitor.is_stored(first_id)
    reset.click()
    expect(visitor.turns).to_have_count(0)
    visitor.eventually(lambda: not visitor.is_stored(first_id))

    visitor.choose("shapes.png", PICTURE)
    assert visitor.copied(visitor.ask("图里是什么")) == first_answer
    assert visitor.chats[-1] == [user(file_part(visitor.uploaded_ids()[1]), "图里是什么")]

    visitor.ask_until_mid_answer("Tell a story.")
    reset.click()
    reset.click()
    assert visitor.aborted_the_request()
    expect(visitor.turns).to_have_count(0)

    held_count = visitor.hold_next(TOKENIZE)
    visitor.box.fill("How much?")
    held_count()
    with visitor.page.expect_event("requestfailed", lambda request: TOKENIZE in request.url):
        reset.click()
    expect(visitor.page.locator("#cost")).to_be_empty()

    # The upload ends after the reset, when its file is no longer wanted.
    held_upload = visitor.hold_next(FILES)
    visitor.choose("late.png", PICTURE)
    visitor.send("And this?")
    expect(visitor.turns).to_contain_text("Uploading")
    reset.click()
    held_upload().continue_()
    visitor.eventually(lambda: len(visitor.uploaded_ids()) == 3)
    visitor.eventually(lambda: not any(map(visitor.is_stored, visitor.uploaded_ids())))
    expect(visitor.cards).to_have_count(0)
    expect(visitor.box).to_have_value("")

    assert visitor.copied(visitor.ask("图里是什么"))
    assert visitor.chats[-1] == [user("图里是什么")]
    visitor.assert_no_error_anywhere()


def test_follow_ups_upload_nothing_again_and_cost_what_was_shown(visitor, server):
    page = visitor.page
    visitor.open(server)
    expect(page.get_by_role("banner")).to_contain_text(server.model.name)
    visitor.drop_or_paste("drop", "clip.mp4", clip(), "video/mp4")
    page.get_by_label("Frames", exact=True).fill("2")
    page.get_by_label("From (s)").fill("1")
    page.get_by_label("To (s)").fill("0.5")
    visitor.send("What happens?")
    expect(visitor.cards).to_contain_text("The end must come after the start.")
    expect(visitor.turns).to_have_count(0)
    page.get_by_label("To (s)").fill("1.8")
    shown = visitor.cost()
    first = visitor.ask("What happens?")
    assert prompt_tokens(first) == shown
    expect(first.locator(".times li")).to_have_text(["1.20 s", "1.60 s"])
    expect(first.locator(".timings")).to_contain_text(re.compile(r"Prefill .*Total \d"))

    # The picture's options change while a count with the old ones is under way.
    held_count = visitor.hold_next(TOKENIZE)
    visitor.drop_or_paste("paste", "shapes.png", PICTURE, "image/png")
    visitor.box.fill("And this?")
    stale_count = held_count()
    page.get_by_label("Detail").select_option("low")
    stale_count.continue_()
    shown = visitor.cost()
    second = visitor.ask("And this?")
    assert prompt_tokens(second) == shown
    expect(second.locator(".seen")).to_have_text(re.compile("shapes.png · 64.64 · 16 tokens"))

    # The text changes while a count is under way.
    held_count = visitor.hold_next(TOKENIZE)
    visitor.box.fill("Why")
    stale_count = held_count()
    visitor.box.fill("Why is that so?")
    stale_count.continue_()
    shown = visitor.cost()
    assert prompt_tokens(visitor.ask("Why is that so?")) == shown

    video_id, picture_id = visitor.uploaded_ids()
    assert visitor.chats[-1] == [
        user(file_part(video_id, num_frames=2, start_s=1, end_s=1.8), "What happens?"),
        assistant(visitor.copied(first)),
        user(file_part(picture_id, detail="low"), "And this?"),
        assistant(visitor.copied(second)),
        user("Why is that so?"),
    ]
    visitor.assert_no_error_anywhere()

    server.http.delete(f"{FILES}/{video_id}").raise_for_status()
    expect(visitor.ask("After it has expired?").locator(".usage")).to_be_visible()
    _, _, renewed_id = visitor.uploaded_ids()
    page.goto("about:blank")
    visitor.eventually(lambda: not any(map(visitor.is_stored, [picture_id, renewed_id])))


def test_only_a_plain_enter_sends_and_stopping_leaves_a_valid_history(visitor, server):
    visitor.open(server)
    expect(visitor.box).to_be_focused()
    visitor.box.press("Enter")
    visitor.box.fill("图里")
    visitor.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    visitor.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    visitor.box.press("Shift+Enter")
    expect(visitor.box).to_have_value("图里\n")
    expect(visitor.turns).to_have_count(0)

    held_chat = visitor.hold_next(CHAT)
    visitor.button("Send").dblclick()
    held_chat()
    visitor.send("typed meanwhile")
    expect(visitor.turns).to_have_count(1)
    expect(visitor.turns.locator(".waiting")).to_be_visible()
    visitor.box.press("Escape")
    expect(visitor.turns).to_have_count(0)
    expect(visitor.box).to_have_value("图里\ntyped meanwhile")

    stopped = visitor.ask_until_mid_answer("Tell a story.")
    visitor.button("Stop").click()
    assert visitor.aborted_the_request()
    expect(stopped.locator(".note")).to_have_text("Stopped.")
    expect(visitor.ask("Go on.").locator(".usage")).to_be_visible()
    assert visitor.chats == [
        [user("Tell a story.")],
        [user("Tell a story."), assistant(visitor.copied(stopped)), user("Go on.")],
    ]
    visitor.assert_no_error_anywhere()


def test_a_refused_message_comes_back_with_the_reason_on_a_phone(visitor, cramped):
    page = visitor.page
    page.set_viewport_size({"width": 340, "height": 640})
    visitor.open(cramped)
    # As a proxy would refuse it.
    page.route(f"**{FILES}", lambda route: route.fulfill(status=413, body="<h1>No</h1>"), times=1)
    # No browser plays this, and its label does not say that it is a video.
    name = "long" * 30 + ".avi"
    visitor.choose(name, film(30, "avi", "ffv1"), "application/octet-stream")
    expect(visitor.notice).to_contain_text(f"too large for the server.{name} was not uploaded")
    visitor.button("Try again").click()
    expect(visitor.cards).to_contain_text(re.compile(r"No preview[\s\S]*3 frames"))
    expect(page.get_by_label("Detail")).to_be_hidden()
    page.get_by_label("Frames", exact=True).fill("4")
    too_long = "q" * 300
    visitor.box.fill(too_long)
    assert visitor.cost() > 400
    expect(visitor.notice).to_contain_text("more than the model can read")
    visitor.box.press("Enter")
    visitor.eventually(lambda: visitor.chats)
    expect(visitor.box).to_have_value(too_long)
    expect(visitor.notice).to_contain_text("more than the model can read")
    expect(page.get_by_label("Frames", exact=True)).to_have_value("4")
    expect(visitor.button("Send")).to_be_in_viewport(ratio=1)

    visitor.added_fields = ENDLESS
    turn = visitor.ask("What happens?")
    expect(turn.locator(".note")).to_contain_text("cut short")
    expect(turn.locator(".times li")).to_have_count(4)
    expect(visitor.notice).to_be_empty()
    assert len(visitor.uploaded_ids()) == 1
    for scrolling in ("html", "#scroller"):
        assert page.locator(scrolling).evaluate("box => box.scrollWidth - box.clientWidth") == 0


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


def test_the_key_is_asked_for_until_it_is_right_and_then_sent_everywhere(visitor, tiers, server):
    page, accepted = visitor.page, set()
    server = tiers.gateway(server, api_key="sesame")
    server.http.headers["authorization"] = "Bearer sesame"

    def note(response):
        if response.ok and re.search("/v1/|/tokenize", response.url):
            accepted.add(response.request.method + " " + response.url.removeprefix(server.url))

    page.on("response", note)
    visitor.open(server)
    dialog, field = page.get_by_role("dialog"), page.get_by_role("textbox", name="API key")
    expect(page.get_by_role("banner")).to_contain_text("Needs an API key")
    visitor.choose("shapes.png", PICTURE)
    expect(visitor.cards).to_contain_text("Waiting for the API key")
    visitor.send("What is this?")
    visitor.button("Cancel").click()
    expect(visitor.box).to_have_value("What is this?")
    expect(visitor.notice).to_contain_text("needs an API key")
    expect(dialog).to_be_hidden()

    visitor.button("Enter key").click()
    field.fill("barley")
    field.press("Enter")
    expect(dialog).to_contain_text("did not accept")
    field.fill("sesame")
    field.press("Enter")
    assert visitor.cost() == prompt_tokens(visitor.ask("What is this?"))
    expect(page.get_by_role("banner")).to_contain_text(server.model.name)
    visitor.button("Reset").click()
    [file_id] = visitor.uploaded_ids()
    visitor.eventually(lambda: not visitor.is_stored(file_id))
    visitor.eventually(lambda: len(accepted) == 5)
    posts = {f"POST {path}" for path in (FILES, TOKENIZE, CHAT)}
    assert accepted == posts | {"GET /v1/models", f"DELETE {FILES}/{file_id}"}
    assert page.evaluate("localStorage.length + document.cookie.length") == 0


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


def test_a_restart_with_a_key_and_a_renamed_file_do_not_end_the_chat(
    visitor, tiers, server, tmp_path
):
    page, photo = visitor.page, tmp_path / "photo.png"
    server = tiers.gateway(server, root_path="/vlm")
    photo.write_bytes(PICTURE)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    visitor.open(server, "/vlm/")
    visitor.choose_from_disk(photo)
    first = visitor.ask("What is this?")
    photo.rename(tmp_path / "other.png")

    stop(server)
    visitor.send("And")
    expect(visitor.notice).to_contain_text("cannot be reached")
    expect(page.get_by_role("banner")).to_contain_text("Waiting for the server")
    start_again(server)
    expect(visitor.notice).to_be_empty()
    expect(page.get_by_role("banner")).to_contain_text(server.model.name)
    assert visitor.cost() > prompt_tokens(first)

    stop(server)
    port = server.tiers[0].flags["port"]
    locked = tiers.gateway(server, api_key="sesame", port=port, root_path="/vlm")
    page.keyboard.type(" what")
    expect(visitor.notice).to_contain_text("needs an API key")
    page.keyboard.type(" else?")
    expect(visitor.box).to_have_value("And what else?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("textbox", name="API key")).to_be_focused()
    page.keyboard.type("sesame\n")
    assert prompt_tokens(visitor.ended(visitor.turns.nth(1))) > prompt_tokens(first)
    assert visitor.chats[-1][0] == user(file_part(visitor.uploaded_ids()[-1]), "What is this?")
    expect(visitor.notice).to_be_empty()
    assert f"{server.url}/vlm{MARKDOWN}" in requested
    assert all(url.startswith((f"{server.url}/vlm/", "blob:", "data:")) for url in requested)
    stop(locked)


@pytest.mark.slow
def test_a_large_file_that_is_lost_on_both_sides_can_be_left_out(visitor, server, tmp_path):
    large = tmp_path / "large.png"
    with large.open("wb") as file:
        file.write(PICTURE)
        file.truncate(65 << 20)  # The page keeps no copy of a file of this size.
    visitor.open(server)
    visitor.choose_from_disk(large)
    visitor.ask("What is this?")
    large.unlink()
    server.http.delete(f"{FILES}/{visitor.uploaded_ids()[0]}").raise_for_status()

    visitor.send("And?")
    expect(visitor.notice).to_contain_text("moved or changed on this device.large.png")
    visitor.button("Continue without it").click()
    expect(visitor.notice).to_be_empty()
    expect(visitor.ask("And?").locator(".usage")).to_be_visible()
    assert visitor.chats[-1][0] == user("What is this?")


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


def test_advice_is_in_the_pages_words_and_what_it_suggests_fits(visitor, cramped):
    page = visitor.page
    frames = page.get_by_label("Frames", exact=True)
    visitor.open(cramped)
    visitor.choose("clip.mp4", film(500, rate=100), "video/mp4")
    page.get_by_label("From (s)").fill("20")
    expect(visitor.notice).to_contain_text("clip.mp4: From is 20, but the video is only 5 s long.")
    expect(visitor.cards).to_contain_text("Change its options")
    page.get_by_label("From (s)").fill("")

    frames.fill("500")
    visitor.send("What happens?")
    visitor.eventually(lambda: visitor.chats)
    expect(visitor.notice).to_contain_text("Set Frames to")
    expect(visitor.notice).not_to_contain_text(API_TERMS)
    most = int(re.search(r"room for (\d+) frame", visitor.cards.text_content())[1])
    frames.fill(str(most + 2))
    assert visitor.cost() >= 400
    frames.fill(str(most))
    expect(visitor.ask("What happens?").locator(".times li")).to_have_count(most)

    visitor.button("Reset").click()
    visitor.choose("long.pdf", document([scene(n) for n in range(12)]), "application/pdf")
    expect(visitor.notice).to_contain_text("Choose fewer in Pages")
    page.get_by_label("Pages").fill("13")
    expect(visitor.notice).to_contain_text("long.pdf: Pages asks for page 13")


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


def test_reset_can_be_undone_and_leaving_asks_first(visitor, server):
    page, asked = visitor.page, []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.dismiss()))
    visitor.open(server)
    visitor.box.click()
    page.reload()
    assert asked == []

    visitor.choose("first.png", PICTURE)
    answer = visitor.copied(visitor.ask("What is this?"))
    visitor.choose("second.png", PICTURE)
    visitor.box.fill("And this?")
    visitor.cost()
    visitor.button("Reset").dblclick()
    expect(visitor.turns).to_have_count(0)
    visitor.eventually(lambda: not any(map(visitor.is_stored, visitor.uploaded_ids())))
    visitor.button("Undo reset").click()
    expect(visitor.box).to_have_value("And this?")
    expect(visitor.ask("And this?").locator(".seen")).to_contain_text("second.png")
    assert visitor.chats[-1][1] == assistant(answer)
    assert [len(message["content"]) for message in visitor.chats[-1][::2]] == [2, 2]
    visitor.assert_no_error_anywhere()

    page.evaluate("location.reload()")
    assert visitor.eventually(lambda: asked) == ["beforeunload"]
    expect(visitor.turns).to_have_count(2)
