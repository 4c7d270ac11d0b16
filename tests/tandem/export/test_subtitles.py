import re
import unicodedata

import av
import pytest

from tandem import BatchError
from tandem.export.api import export
from tests.tandem.export.stored import ERROR, line, watched, window, write_job

SUFFIXES = pytest.mark.parametrize("suffix", [".srt", ".vtt"])
MARKUP = [
    "one\n\n\r\n2\n00:00:01,000 --> 00:00:02,000\nthree",
    "<b>bold</b> <font color=red>red</font> a < b and c > d <00:01.000>",
    r'{\an8}top {"people": 1} {y:i} C:\New\home',
    "Tom &amp; Jerry & Co &#65;",
    "3",
    "NOTE 猫 🐈",
]


def read(path):
    """Returns each cue's times, and its text as FFmpeg would draw it."""
    cues = []
    with av.open(path) as container:
        for packet in container.demux():
            for cue in packet.decode() if packet.size else ():
                text = cue.ass.decode().split(",", 8)[-1].replace(r"\{{}", "\0")
                text = re.sub(r"\{.*?\}", "", text).replace("\0", "{").replace(r"\N", "\n")
                times = [float(t * packet.time_base) for t in (packet.pts, packet.duration)]
                cues.append((times[0], round(sum(times), 3), text))
    return cues


def subtitles(folder, lines, suffix=".srt", source=None, **settings):
    results = write_job(folder / "job.jsonl", lines, **{"window": 5} | settings)
    export([results], out := folder / f"job{suffix}", source=source)
    return read(out)


@SUFFIXES
def test_a_player_shows_markup_as_text(tmp_path, suffix):
    lines = [window("a", at, len(MARKUP), caption=text) for at, text in enumerate(MARKUP)]
    shown = [text for _, _, text in subtitles(tmp_path, lines, suffix)]
    alike = [unicodedata.normalize("NFKC", text).replace("\u2060", "") for text in shown]
    assert alike == [re.sub(r"[\r\n]+", "\n", text) for text in MARKUP]


@SUFFIXES
def test_text_that_a_file_cannot_hold_does_not_end_it(tmp_path, suffix):
    texts = ["a\0b\udce9\u2028\u2028c", " \n", "last"]
    lines = [window("a", at, 3, caption=text) for at, text in enumerate(texts)]
    assert subtitles(tmp_path, lines, suffix) == [(0, 5, "a b\ufffd\nc"), (10, 15, "last")]


@SUFFIXES
def test_times_go_past_a_day_and_past_100_hours(tmp_path, suffix):
    starts = [59.9996, 90_000.25, 400_000.5]
    lines = [watched("cam", 0, caption="x") | {"start_s": s, "end_s": s + 1} for s in starts]
    cues = subtitles(tmp_path, lines, suffix, column=None)
    assert [cue[:2] for cue in cues] == [(60, 61), (90_000.25, 90_001.25), (400_000.5, 400_001.5)]


def test_overlapping_windows_are_shown_one_at_a_time(tmp_path):
    lines = [window("a", at, 3, caption=f"w{at}") | {"end_s": 5.0 * at + 8} for at in range(3)]
    assert subtitles(tmp_path, lines) == [(0, 5, "w0"), (5, 10, "w1"), (10, 18, "w2")]


def test_a_caption_holds_through_still_windows_but_not_through_gaps(tmp_path):
    still, offline = {"skipped": "still"}, {"skipped": "offline", "reason": "No answer."}
    kinds = [{"caption": "A"}, still, still, offline, still, {"error": ERROR}, {"caption": "B"}]
    lines = [watched("cam", at, **kind) for at, kind in enumerate(kinds)]
    assert subtitles(tmp_path, lines, column=None) == [(0, 30, "A"), (40, 50, "A"), (60, 70, "B")]


def test_other_answers_and_raised_alerts_are_named(tmp_path):
    reasons = dict.fromkeys(("caption", "people"), "stop")
    alerts = {"person": 0.7, "fire": 0.55, "smoke": None}
    lines = [window("a", 0, 1, people=" Two.", finish_reasons=reasons, alerts=alerts)]
    settings = {"ask": {"people": "?"}, "alert": dict.fromkeys(alerts, "?"), "alert_threshold": 0.6}
    assert subtitles(tmp_path, lines, **settings) == [
        (0, 5, "about a\npeople: Two.\nAlert: person")
    ]


def test_rows_with_their_own_times_are_subtitles_of_their_file(tmp_path):
    times = {"late": {"Start S": "1:30,5", "End S": "95"}, "early": {"end_s": 4}}
    lines = [line(row, path="film.mp4", **own) for row, own in times.items()]
    cues = subtitles(tmp_path, lines, window=None)
    assert cues == [(0, 4, "about early"), (90.5, 95, "about late")]
    with pytest.raises(BatchError, match="need a job with --window"):
        subtitles(tmp_path, [line("a")], window=None)


def test_one_of_several_sources_must_be_chosen(tmp_path):
    paths = ["x/a.mp4", "y/a.mp4", "https://u:secret@host.test/b.mp4?sig=secret"]
    lines = [window(number, 0, 1, path=path) for number, path in enumerate(paths)]
    for source, row in (("y/a.mp4", 1), ("b.mp4", 2), (paths[2], 2)):
        assert subtitles(tmp_path, lines, source=source) == [(0, 5, f"about {row}")]
    listed = "Give --source with one of 'https://host.test/b.mp4', 'x/a.mp4', 'y/a.mp4'"
    for source, message in (
        (None, f"A subtitle file is for one source. {listed}."),
        ("a.mp4", "Several sources match 'a.mp4'. Give --source with one of 'x/a.mp4', 'y/a.mp4'."),
        ("c.mp4", f"No source is 'c.mp4'. {listed}."),
    ):
        with pytest.raises(BatchError) as raised:
            subtitles(tmp_path, lines, source=source)
        assert str(raised.value) == message


def test_cameras_that_differ_only_by_their_query_keep_it(tmp_path):
    lines = [watched(f"rtsp://nvr/live?channel={n}", 0, caption=f"c{n}") for n in (1, 2)]
    assert subtitles(tmp_path, lines, source="live?channel=2", column=None) == [(0, 10, "c2")]
    with pytest.raises(BatchError, match=r"'rtsp://nvr/live\?channel=1', '.*channel=2'"):
        subtitles(tmp_path, lines, column=None)


def test_two_rows_of_one_file_hold_their_own_captions_without_an_order(tmp_path):
    lines = [window(row, 0, 2, path="a.mp4") for row in "ab"]
    lines += [window(row, 1, 2, path="a.mp4", skipped="still") for row in "ab"]
    assert subtitles(tmp_path, lines) == [(0, 10, "about a"), (0, 10, "about b")]
