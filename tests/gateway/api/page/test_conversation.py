"""The chat page: sending, stopping, following up and resetting."""

import re

from playwright.sync_api import expect

from tests.gateway.api.page.samples import PICTURE, file_part, prompt_tokens
from tests.gateway.api.page.visitor import (
    CHAT,
    FILES,
    TOKENIZE,
)
from tests.support.messages import assistant, clip, user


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
