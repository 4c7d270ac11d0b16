"""The chat page after a refusal, a missing key or a restart of the server."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.api.page.samples import PICTURE, file_part, prompt_tokens
from tests.gateway.api.page.visitor import (
    CHAT,
    ENDLESS,
    FILES,
    MARKDOWN,
    TOKENIZE,
)
from tests.support.media.documents import document
from tests.support.media.drawing import film
from tests.support.messages import scene, user

API_TERMS = re.compile("max_media_tokens|num_frames|start_s|max-model-len")


def stop(server):
    server.tiers[0].stop()


def start_again(server):
    server.tiers[0].start()
    server.wait_until_ready()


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
