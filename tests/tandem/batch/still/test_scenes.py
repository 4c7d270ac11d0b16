"""What counts as a change, in real encoded video."""

import pytest

from tandem.batch.still.compare import is_still
from tandem.batch.still.frames import Unreadable
from tandem.batch.still.scenes import read_scene
from tests.support.media.drawing import film
from tests.tandem.batch.still.footage import TIMES, room, story

QUICK = {"preset": "ultrafast", "crf": "28", "g": "2"}


@pytest.fixture
def video(tmp_path):
    def video(*parts):
        (path := tmp_path / "video").write_bytes(b"".join(parts))
        return path

    return video


def answered(path, seconds):
    """Returns `A` for each second that would be answered, and `-` for each that is still."""
    marks, last = "", None
    for second in range(seconds):
        scene = read_scene(path, second, second + 1)
        still = is_still(scene, last)
        marks, last = marks + "A-"[still], last if still else scene
    return marks


IGNORED = {
    "noise": lambda n: room(noise=8, seed=n),
    "noise at night": lambda n: room(light=0.15, noise=10, seed=n),
    "exposure": lambda n: room(light=1 + 0.03 * n),
    "a small clock": lambda n: room(clock=(TIMES[n], (8, 8), 14)),
    "a large clock": lambda n: room(clock=(TIMES[n], (460, 390), 28)),
    "a clock at night": lambda n: room(clock=(TIMES[n], (8, 200), 20), light=0.15, noise=5, seed=n),
    "swaying": lambda n: room(person=(300 + n, 150, 360 + n, 350)),
}
CHANGES = {
    "a distant person": lambda n: room(person=n == 2 and (200, 100, 208, 120), noise=3, seed=n),
    "one beside the clock": lambda n: room(
        person=n == 2 and (160, 4, 172, 34), clock=(TIMES[n], (8, 8), 14)
    ),
    "one at night": lambda n: room(
        person=n == 2 and (200, 100, 220, 150), light=0.15, noise=5, seed=n
    ),
    "a fall": lambda n: room(person=(200, 100, 212, 130) if n < 2 else (200, 118, 230, 130)),
    "the lights": lambda n: room(light=1 if n < 3 else 0.3),
    "a night light": lambda n: room(light=0.15 if n < 3 else 0.05),
}


@pytest.mark.parametrize("name", IGNORED | CHANGES)
def test_only_what_happens_in_the_scene_is_a_change(video, name):
    pictures = list(map((IGNORED | CHANGES)[name], range(4)))
    scene = read_scene(video(film(pictures, rate=4, options=QUICK)), 0, 1)
    assert (scene is not None) == (name in IGNORED)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *[(container, "libx264") for container in ("mp4", "matroska", "mpegts", "h264")],
        ("avi", "mpeg4"),
    ],
)
def test_the_window_after_someone_enters_or_leaves_is_answered(video, container, codec):
    path = video(film(story("..eppl..p.."), container, codec, rate=5, options={"g": "7"}))
    assert answered(path, 11) == "A-AA-AA-AA-"


def test_times_go_on_where_a_streams_clock_restarts(video):
    path = video(*(film(story(part), "mpegts", rate=5) for part in ("...", "pp.")))
    assert answered(path, 6) == "A--A-A"


@pytest.mark.parametrize("rate", [5, 30])
def test_someone_who_runs_past_is_seen(video, rate):
    pictures = story("...", rate)
    pictures[rate : rate + 2 * rate // 5] = story("p", rate)[: 2 * rate // 5]
    assert read_scene(video(film(pictures, rate=rate, options={"g": "250"})), 0, 3) is None


def test_a_slow_change_adds_up(video):
    pictures = [room(light=1 - 0.03 * n, size=(192, 108)) for n in range(8)]
    marks = answered(video(film(pictures, rate=1)), 8)
    assert marks.startswith("A--")
    assert marks.count("A") == 2


def test_a_window_that_the_file_does_not_cover_is_not_still(video):
    with pytest.raises(Unreadable, match="ends before"):
        read_scene(video(film(story(".."), rate=5)), 0, 5)
