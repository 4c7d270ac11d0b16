import pytest

from tandem.batch.files import remote
from tandem.batch.files.stores import base
from tandem.export.api import export
from tests.support.media.drawing import encoded, film, numbered
from tests.support.servers.stores import WebServer
from tests.tandem.export.stored import line, thumbnails_in, watched, window, write_job


@pytest.fixture
def page(tmp_path):
    return tmp_path / "job.html"


def test_thumbnails_are_spread_over_a_recording_and_show_where_alerts_begin(page, caplog):
    page.with_name("a.mp4").write_bytes(film([numbered(second) for second in range(50)], rate=1))
    lines = [window("a", at, 10, alerts={"person": float(at in (3, 4))}) for at in range(10)]
    results = write_job(page.with_name("job.jsonl"), lines, "a", window=5, alert={"person": "?"})
    export([results], page, thumbnails=4)
    assert thumbnails_in(page) == {"0-0": 2, "3-0": 17, "4-0": 22, "7-0": 37}
    assert "limited to 4 of 10" in caplog.text
    assert "limited to 4 of 10" in page.read_text()


def test_only_a_picture_enters_the_page_as_a_cameras_thumbnail(page, caplog):
    page.with_name("0.jpg").write_bytes(encoded(numbered(7), "JPEG"))
    page.with_name("1.jpg").write_text("private")
    lines = [watched("rtsp://cam", at, caption="x", thumbnail=f"{at}.jpg") for at in range(3)]
    export([write_job(page.with_name("job.jsonl"), lines, column=None, window=10)], page)
    assert thumbnails_in(page) == {"0-0": 7}
    assert "could not be made: 2" in caplog.text


def test_a_url_gives_its_thumbnail_but_not_its_signature(page, caplog, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(base, "FIRST_PAUSE_S", 0.005)
    with WebServer({"a b.png": encoded(numbered(3), "PNG")}) as web:
        urls = [f"{web.url}/{name}?sig=hunter2" for name in ("a b.png", "gone.png")]
        more = {"note": f"See {urls[1]} too", "links": [urls[1]], "db": "ftp://me:hunter2@db/x"}
        lines = [line(number, path=url) for number, url in enumerate(urls)]
        lines[0] = more | lines[0]
        export([write_job(page.with_name("job.jsonl"), lines, range(2))], page)
    remote.forget_clients()
    assert thumbnails_in(page) == {"0-0": 3}
    assert "could not be made: 1" in caplog.text
    assert f"See {web.url}/gone.png too" in page.read_text()
    assert "hunter2" not in page.read_text() + caplog.text


def test_a_replaced_recording_does_not_get_the_new_files_pictures(page):
    for name, number in (("a.mp4", 1), ("b.mp4 (2)", 2)):
        page.with_name(name).write_bytes(film([numbered(number)] * 10, rate=1))
    lines = [watched(name, 0, caption="x") for name in ("a.mp4", "a.mp4 (2)", "b.mp4 (2)")]
    export([write_job(page.with_name("job.jsonl"), lines, column=None, window=10)], page)
    assert thumbnails_in(page) == {"1-0": 1, "2-0": 2}
