"""Thumbnails, and the process that decodes for a reader."""

import io
import os
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from tandem.batch.still.frames import Unreadable
from tandem.batch.still.reader import NoPicture, PictureReader
from tandem.batch.still.thumbnails import make_thumbnail
from tests.support.media.drawing import distance, encoded, film, number_on, numbered
from tests.support.patience import eventually


def thumbnail(folder, data, at_s=0):
    (folder / "file").write_bytes(data)
    return Image.open(io.BytesIO(make_thumbnail(folder / "file", at_s, 160)))


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_thumbnail_shows_the_given_moment(tmp_path, container):
    assert number_on(thumbnail(tmp_path, film(40, container), 2.55)) == 25


def test_a_videos_thumbnail_is_upright_and_has_square_pixels(tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = 2

    shown = thumbnail(tmp_path, film([numbered(5, (320, 160))], prepare=prepare))
    assert distance(shown, numbered(5, (160, 40)).rotate(90, expand=True)) < 16


def test_a_video_in_an_unknown_codec_is_refused_with_the_reason(tmp_path):
    data = film(3, "matroska").replace(b"V_MPEG4/ISO/AVC", b"V_MPEG4/ISO/XYZ")
    with pytest.raises(Unreadable, match="no video stream that can be read"):
        thumbnail(tmp_path, data)


def test_a_photos_thumbnail_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    stored = numbered(5, (640, 320)).rotate(90, expand=True)
    shown = thumbnail(tmp_path, encoded(stored, "JPEG", exif=exif))
    assert distance(shown, numbered(5, (160, 80))) < 16


def test_a_reader_outlives_a_bad_file_and_a_hang(tmp_path):
    os.mkfifo(tmp_path / "stuck")
    (tmp_path / "page").write_text("<html>")
    numbered(5).save(tmp_path / "good.png")
    with PictureReader(timeout_s=0.1) as reader:
        with pytest.raises(NoPicture, match=r"over 0\.1 s"):
            reader.scene(tmp_path / "stuck")
        reader._timeout_s = 300
        with pytest.raises(NoPicture, match="Invalid data"):
            reader.scene(tmp_path / "page")
        assert number_on(Image.open(io.BytesIO(reader.thumbnail(tmp_path / "good.png")))) == 5


def test_a_stuck_worker_ends_with_its_parent(tmp_path):
    os.mkfifo(fifo := tmp_path / "stuck")
    code = f"from {PictureReader.__module__} import *; PictureReader().scene({str(fifo)!r})"
    # Opening the pipe returns once the worker reads it.
    with subprocess.Popen([sys.executable, "-c", code]) as parent, fifo.open("wb"):
        [worker] = psutil.Process(parent.pid).children()
        parent.kill()

        def has_ended():
            try:
                return worker.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        assert eventually(has_ended)
