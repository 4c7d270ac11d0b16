import os
from pathlib import Path

import pytest

from tandem.watch.sources import recording
from tandem.watch.sources.types import Failed, Finished, Notice, Window
from tests.support.media.drawing import film
from tests.support.patience import PATIENCE_S, eventually
from tests.tandem.watch.sources.following import Follower


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_QUIET_S", PATIENCE_S)
    (tmp_path / "recordings").mkdir()
    return tmp_path / "recordings"


def put(path, data, *, is_old=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    if is_old:
        os.utime(path, (1e9, 1e9))


def names(events, folder):
    return [str(Path(event.source).relative_to(folder)) for event in events]


def test_files_are_read_in_order_by_one_process_and_only_once(tmp_path, folder):
    video = film(15)
    order = [f"{day}/{number}.mp4" for day in ("day9", "day10") for number in (1, 2, 10)]
    for name in [*order, ".hidden.mp4", "@eaDir/1.mp4", "day9/3.tmp.mp4", "day9/3.jpg"]:
        put(folder / name, video)
    put(folder / "day9/5.mp4", b"no video" * 100)
    (folder / "day9/loop").symlink_to(folder)

    with Follower(folder, tmp_path) as first:
        assert names(first.wait_for(Finished, 6), folder) == order
        assert len(first.readers()) == 1
        assert names(first.stop().of(Failed), folder) == ["day9/5.mp4"]
    assert first.spans() == [(0, 1), (1, 1.5)] * 6
    assert {window.stream for window in first.of(Window)} == {f"{folder}/day9", f"{folder}/day10"}

    (folder / order[0]).unlink()
    with Follower(folder, tmp_path, after=first.events) as second:
        put(folder / "day11/1.mp4", video, is_old=False)
        second.wait_for(Finished)
        assert set(names(second.stop().events, folder)) == {"day11/1.mp4"}


def test_each_cameras_newest_file_is_followed_as_it_grows(tmp_path, folder):
    data = film(100, "mpegts")
    rest = [data[at : at + 188] for at in range(len(data) // 2, len(data), 188)]
    for camera in "ab":
        put(folder / camera / "1.ts", data[: len(data) // 2], is_old=False)

    def grow():
        for camera in "ab":
            with (folder / camera / "1.ts").open("ab") as file:
                file.write(rest[0][:4])
        rest[0] = rest[0][4:] or rest.pop(1)
        return len({window.stream for window in follower.of(Window)}) == 2

    with Follower(folder, tmp_path, 2) as follower:
        eventually(grow)
        assert not follower.of(Finished)
        with (folder / "a/1.ts").open("ab") as file:
            file.write(b"".join(rest))
        put(folder / "a/2.mp4", film(10), is_old=False)
        assert names(follower.wait_for(Finished, 2), folder) == ["a/1.ts", "a/2.mp4"]
        follower.stop()

    windows = [window for window in follower.of(Window) if window.source.endswith("a/1.ts")]
    assert [(window.start_s, window.end_s) for window in windows] == [
        (at_s, at_s + 2) for at_s in range(0, 10, 2)
    ]


def test_a_file_that_grows_after_a_long_rest_is_read_on(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(recording, "_QUIET_S", 0)
    put(folder / "1.ts", data := film(20, "mpegts"))  # Another encoding could give other bytes.
    with Follower(folder, tmp_path) as follower:
        follower.wait_for(Finished)
        put(tmp_path / "longer", data * 2)
        (tmp_path / "longer").rename(folder / "1.ts")
        follower.wait_for(Finished, 2)

    assert follower.spans() == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_a_file_that_is_deleted_before_its_turn_is_reported(tmp_path, folder):
    for name in ("1.mp4", "2.mp4"):
        put(folder / name, film(10))
    with Follower(folder, tmp_path, limit=1) as follower:
        follower.wait_for(Window)
        (folder / "2.mp4").unlink()
        follower.limit = None
        [failed] = follower.wait_for(Failed)
        folder.rename(tmp_path / "elsewhere")
        [notice] = follower.wait_for(Notice)

    assert names([failed], folder) == ["2.mp4"]
    assert "No such file" in failed.reason
    assert "Cannot list" in notice.message


def test_closing_leaves_no_process_and_no_clip_that_was_not_given(tmp_path, folder):
    put(folder / "1.mp4", film(50))
    with Follower(folder, tmp_path, limit=1) as follower:
        [window] = follower.wait_for(Window)
        eventually(lambda: len(list(follower.clips.iterdir())) == 2)

    assert list(follower.clips.iterdir()) == [window.clip]
    assert not follower.readers()
