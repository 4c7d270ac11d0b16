import json

import pytest
from playwright.sync_api import expect

from tandem.export.api import export
from tests.support.browser import chromium
from tests.support.media.drawing import SIZE, encoded, film, numbered
from tests.support.tiers.cluster import PATIENCE_S
from tests.tandem.export.stored import ERROR, line, watched, window, write_job
from tests.tandem.export.test_subtitles import MARKUP

HOSTILE = "</script><!-- <img src=x onerror=\"document.title='run'\"> &amp; {policy}"
ODD_NAME = "javascript:a #1?%41 é"


@pytest.fixture(scope="module")
def context():
    with chromium() as browser:
        context = browser.new_context(timezone_id="Asia/Kolkata")
        context.set_default_timeout(1000 * PATIENCE_S)
        yield context


@pytest.fixture
def tab(context):
    """The test fails if the page throws, breaks its policy, or asks for anything but a file."""
    problems = []
    with context.new_page() as tab:
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("console", lambda note: "Security Policy" in note.text and problems.append(note))
        is_local = ("file:", "data:", "blob:")
        tab.on("request", lambda sent: sent.url.startswith(is_local) or problems.append(sent.url))
        yield tab
    assert problems == []


@pytest.fixture
def show(tab, tmp_path):
    def show(lines, order=None, **settings):
        results = write_job(tmp_path / "job.jsonl", lines, order, **settings)
        export([results], page := tmp_path / "pages" / "job.html", thumbnails=0)
        tab.goto(page.as_uri())

    return show


@pytest.fixture(scope="module")
def video():
    return film([numbered(second) for second in range(30)], "webm", "libvpx-vp9", rate=1)


def first_seek(tab):
    """Returns a function that waits for the next seek of a video, and returns its time."""
    tab.evaluate("""() => {
      window.sought = new Promise((resolve) => addEventListener("seeking", ({ target }) => {
        resolve(target.currentTime);
        target.pause();
      }, { capture: true, once: true }));
    }""")
    return lambda: tab.evaluate("sought")


def test_a_camera_shows_its_times_of_day_alerts_gaps_and_summary(tab, show, tmp_path, video):
    (tmp_path / "kept.webm").write_bytes(video)
    raised = {"alerts": {"person": 0.838}}
    kinds = [
        {"caption": "Empty.", "alerts": {"person": 0.2}, "start_time": "2026-03-01T10:00:00Z"},
        {"caption": "Someone.", "clip": "kept.webm", "clip_start_s": 2.0} | raised,
        *[{"skipped": "still"} | raised] * 2,
        {"caption": "Empty again.", "alerts": {"person": 0.2}},
        *[{"skipped": "offline", "reason": "No answer."}] * 3,
        {"skipped": "behind"},
        {"error": ERROR},
    ]
    summary = {"source": "rtsp://cam", "start_s": 0, "end_s": 50, "summary": "A visit."}
    (tmp_path / "job.summary.json").write_text(json.dumps({"version": 1, "sources": [summary]}))
    lines = [watched("rtsp://cam", at, **kind) for at, kind in enumerate(kinds)]
    show(lines, column=None, window=10, prompt="?", alert={"person": "Anyone?"})
    texts = ["Empty.", "Someone.", "Still for 20 s", "again", "Offline for 30 s. No answer."]
    expect(tab.locator("#window-list li")).to_contain_text([*texts, "Behind", "It is damaged."])
    expect(tab.locator("#intervals button")).to_have_text(["15:30:10 \u2013 15:30:40"])
    expect(tab.locator("#intervals")).to_contain_text("up to 0.83")
    expect(tab.locator("#window-list .chip.raised").first).to_have_text("person 0.83")
    expect(tab.locator("#summary")).to_contain_text("A visit.It covers only 15:30:00")

    sought = first_seek(tab)
    tab.get_by_role("slider").press("ArrowRight")
    tab.get_by_role("slider").press("Enter")
    assert sought() == 2
    tab.get_by_text("Empty again.").click()
    expect(tab.locator("#screen")).to_contain_text("No video was kept")


def test_an_alerts_clips_play_in_turn_and_still_windows_keep_the_picture(tab, tmp_path):
    (tmp_path / "0.jpg").write_bytes(encoded(numbered(), "JPEG"))
    for name in "ab":
        (tmp_path / f"{name}.webm").write_bytes(film([numbered()] * 2, "webm", "libvpx-vp9"))
    lines = [
        watched("rtsp://cam", 0, caption="First.", clip="a.webm"),
        watched("rtsp://cam", 1, caption="Second.", clip="b.webm", thumbnail="0.jpg"),
        watched("rtsp://cam", 2, skipped="still"),
    ]
    results = write_job(tmp_path / "job.jsonl", lines, column=None, window=10)
    export([results], tmp_path / "job.html")
    tab.goto((tmp_path / "job.html").as_uri())
    expect(tab.locator("#window-list .still img")).to_have_js_property("naturalWidth", SIZE[0])
    tab.get_by_role("button", name="Play").click()
    expect(tab.locator("video")).to_have_attribute("src", "./b.webm")
    expect(tab.locator("#now-text")).to_have_text("Second.")


def test_a_click_plays_that_moment_and_a_missing_file_can_be_picked(tab, show, tmp_path, video):
    (file := tmp_path / f"{ODD_NAME}.mp4").write_bytes(video)
    lines = [window("a", at, 4, path=file.name, caption=f"w{at}") for at in range(4)]
    lines += [window("gone", at, 4, caption=f"w{at}") for at in range(4)]
    show(lines, ["a", "gone"], window=5)
    sought = first_seek(tab)
    tab.locator("#window-list").get_by_text("w2").click()
    assert sought() == 10
    tab.locator("video").evaluate("video => { video.currentTime = 6 }")
    expect(tab.locator("#now-text")).to_have_text("w1")

    tab.get_by_role("searchbox").fill("GONE w3")
    expect(tab.locator("#window-count")).to_have_text("1 match in all sources")
    tab.locator("#window-list").get_by_text("w3").click()
    expect(tab.locator("#screen")).to_contain_text("gone.mp4 is not where this page expects it")
    sought = first_seek(tab)
    with tab.expect_file_chooser() as chooser:
        tab.get_by_role("button", name="Choose the file").click()
    chooser.value.set_files(file)
    assert sought() == 15


@pytest.mark.parametrize("window_s", [5, None])
def test_every_cell_stays_text_and_fits_a_phone(tab, show, tmp_path, window_s):
    path, long = "<b>.mp4", "x" * 300
    times = {"start_s": 0, "end_s": 5}
    summary = {"source": path, "summary": HOSTILE, "warnings": [HOSTILE], **times}
    (tmp_path / "job.summary.json").write_text(json.dumps({"version": 1, "sources": [summary]}))
    own = {HOSTILE: HOSTILE, long: long, "skipped": "still", "clip": "//host.test/a.mp4"}
    answered = own | window("a", 0, 2, path=path, caption=HOSTILE + long, alerts={HOSTILE: 1})
    failed = window("a", 1, 2, path=path, error={"code": "", "message": HOSTILE})
    lines = [answered, failed]
    if not window_s:
        lines = [each | {"tandem": {"row": f"key-{at}"}} for at, each in enumerate(lines)]
    tab.set_viewport_size({"width": 360, "height": 700})
    show(lines, window=window_s, prompt=HOSTILE, alert={HOSTILE: HOSTILE})
    tab.get_by_role("searchbox").fill("</script>")
    listed = tab.locator("#window-list" if window_s else "#cards")
    expect(listed.locator("mark").first).to_have_text("</script>")
    expect(listed.locator(".answer")).to_have_text(HOSTILE + long)
    expect(listed.locator(".problem")).to_have_text(f"Failed. {HOSTILE}")
    expect(tab.locator("dd")).to_have_text([HOSTILE, long, "still", "//host.test/a.mp4"])
    assert (tab.title(), tab.locator("img").count()) == ("job · Tandem", 0)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_large_gallery_is_paged_and_filtered(tab, show, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(numbered(), "PNG"))
    lines = [line(number, path="a.png") for number in range(2100)]
    lines[700] = line(700, path="a.png", error=ERROR)
    lines[1500] = line(1500, finish_reason="length")
    lines[2099] = line(2099, warnings=["A part is damaged."], stamp={"warned": True})
    show(lines, range(len(lines)))
    answers = tab.locator("#cards .answer")
    expect(answers).to_have_text([f"about {number}" for number in range(24)])
    expect(tab.locator("#cards img").first).to_have_js_property("naturalWidth", SIZE[0])
    tab.get_by_role("button", name="View a.png").last.click()
    expect(tab.locator("#viewer-text")).to_have_text("about 23")
    tab.keyboard.press("ArrowRight")
    expect(tab.locator("#viewer-text")).to_have_text("about 24")
    tab.keyboard.press("Escape")
    expect(answers.first).to_have_text("about 24")
    for label, text in {"Errors": "It is", "Cut short": "about 1500", "Warnings": "A part"}.items():
        tab.get_by_role("combobox").select_option(label=f"{label} (1)")
        expect(tab.locator("#cards li")).to_contain_text([text])
        expect(tab.locator("#row-count")).to_have_text("1 of 2,100 rows")


def test_chromium_reads_webvtt_as_the_captions_text(tab, tmp_path):
    lines = [window("a", at, 9, caption=text) for at, text in enumerate(MARKUP[1:])]
    lines.append(window("a", 8, 9, caption="a --> b") | {"start_s": 400_000, "end_s": 400_001})
    export([write_job(tmp_path / "job.jsonl", lines, "a", window=5)], tmp_path / "a.vtt")
    script = """async (text) => {
      const track = document.createElement("track");
      track.src = URL.createObjectURL(new Blob([text]));
      document.body.appendChild(document.createElement("video")).append(track);
      track.track.mode = "hidden";
      await new Promise((resolve) => (track.onload = resolve));
      return [...track.track.cues].map((cue) => [cue.startTime, cue.getCueAsHTML().textContent]);
    }"""
    cues = tab.evaluate(script, (tmp_path / "a.vtt").read_text())
    assert cues == [[each["start_s"], each["caption"]] for each in lines]
