"""Every path here, inside the listed folder or outside it, is one that the test made."""

import asyncio
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tandem
from tandem_core.errors import DeadlineExceeded, InvalidMedia, StartupError
from tandem_core.rpc import uploads
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.media.urls import folder
from tandem_gateway.media.urls.reader import UrlReader
from tandem_gateway.telemetry.request_record import recording
from tests.support.media.drawing import encoded
from tests.support.messages import image, sampled, scene, user
from tests.support.tiers.cluster import PATIENCE_S, eventually

PNG = encoded(scene(920), "PNG")


def at(url):
    return user({"type": "image_url", "image_url": url})


@pytest.fixture(scope="module")
def disk(media):
    outside = media.parent
    for file in (media / "sub/a é#.png", outside / "secret.png", outside / "media-2/a.png"):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(PNG)
    links = {
        "inner.png": "sub/a é#.png",
        "out.png": outside / "secret.png",
        "up": outside,
        "dangling.png": outside / "nothing.png",
        "loop.png": "loop.png",
    }
    for name, target in links.items():
        (media / name).symlink_to(target)
    (outside / "way-in").symlink_to(media)
    os.mkfifo(media / "pipe.png")
    return media.as_uri()


def test_a_file_under_the_folder_is_answered_as_its_bytes_are(guarded, disk):
    paths = ("sub/a%20%C3%A9%23.png", "inner.png", "sub/../inner.png")
    answers = [guarded.ask(at(f"{disk}/{path}")).tokens for path in paths]
    assert answers == [guarded.ask(user(image(PNG))).tokens] * 3
    with guarded.client() as client:
        by_url = client.ask("?", f"{disk}/inner.png", max_tokens=5, cache_salt="fresh")
        assert by_url.choices == client.ask("?", PNG, max_tokens=5).choices


def test_a_list_of_files_is_answered_as_a_video_of_those_frames(guarded, disk, media):
    frames = [encoded(scene(seed), "JPEG") for seed in (921, 922)]
    for at, frame in enumerate(frames):
        (media / f"{at}.jpg").write_bytes(frame)
    listed = {"type": "video", "video": [f"{disk}/{at}.jpg" for at in (0, 1, 0)]}
    by_url = guarded.ask(user(listed))
    assert by_url.tokens == guarded.ask(user(sampled([*frames, frames[0]]))).tokens
    listed["video"].append(f"{disk}/../secret.png")
    assert "no regular file" in guarded.refusal(user(listed))["message"]


def test_all_else_gets_one_refusal_that_tells_nothing(guarded, disk, media):
    paths = [
        *("../secret.png", "../nothing.png", "%2e%2e%2fsecret.png", "sub/../../secret.png"),
        *("../media-2/a.png", "../way-in/inner.png", "out.png", "up/secret.png", "up/nothing.png"),
        *("dangling.png", "loop.png", "pipe.png", "sub", "", "missing.png", "inner.png/x"),
        *("inner.png%00", "x" * 5000),
    ]
    refusals = [guarded.refusal(at(f"{disk}/{path}")) for path in paths]
    assert refusals == refusals[:1] * len(paths)
    assert "no regular file" in refusals[0]["message"] and str(media) not in refusals[0]["message"]
    with guarded.client() as client:
        for path in paths:
            with pytest.raises(tandem.InvalidMedia, match="no regular file"):
                client.ask("?", f"{disk}/{path}")


def test_a_way_out_and_back_does_not_show_which_folders_exist(guarded, disk):
    for outside in ("media-2", "nothing", "way-in/sub/.."):
        assert guarded.post(at(f"{disk}/../{outside}/../media/inner.png")).status_code == 200


def test_a_url_with_a_host_or_a_query_is_not_guessed_at(guarded, disk, media):
    for url in (f"file://host.test{media}/inner.png", "file:inner.png", f"{disk}/inner.png?x"):
        assert guarded.refusal(at(url))["code"] == "invalid_request"


async def _read(chunks):
    return b"".join([chunk async for chunk in chunks])


@pytest.mark.parametrize("swapped", ["sub", "sub/a.png"])
def test_a_link_put_in_after_the_check_is_not_followed(tmp_path, monkeypatch, swapped):
    for side in ("in", "out"):
        (tmp_path / side / "sub").mkdir(parents=True)
        (tmp_path / side / "sub/a.png").write_text(side)
    file = tmp_path / "in/sub/a.png"
    listed = folder.LocalFolder(str(tmp_path / "in"))
    assert asyncio.run(_read(listed.chunks(file.as_uri()))) == b"in"

    def resolve_then_swap(path):
        resolved = os.path.realpath(path)
        if path == file:
            (tmp_path / "in" / swapped).rename(tmp_path / "old")
            (tmp_path / "in" / swapped).symlink_to(tmp_path / "out" / swapped)
        return resolved

    monkeypatch.setattr(folder, "realpath", resolve_then_swap)
    with pytest.raises(InvalidMedia):
        asyncio.run(_read(listed.chunks(file.as_uri())))


@pytest.mark.parametrize("later", [b"12", b"12345"])
def test_a_file_that_changes_length_between_its_readings_is_refused(tmp_path, later):
    (file := tmp_path / "a.png").write_bytes(b"123")
    reader = UrlReader(None, folder.LocalFolder(str(tmp_path)), 100, 100)
    completion = pb.Completion()
    part = completion.messages.add().parts.add(media=pb.Media(url=file.as_uri()))

    async def read_twice():
        with recording("chat", "grpc", None):
            async with reader.resolve(completion, None, None) as read:
                assert await _read(read(part.media.source)) == b"123"
                file.write_bytes(later)
                await _read(read(part.media.source))

    with pytest.raises(InvalidMedia, match="changed"):
        asyncio.run(read_twice())


def test_a_disk_that_hangs_holds_up_only_the_requests_that_read_it(tmp_path, monkeypatch):
    (file := tmp_path / "a.png").write_bytes(b"123")
    is_back, opened, answered = threading.Event(), [], []

    class Hanging(io.FileIO):
        def readinto(self, buffer):
            answered.append(is_back.wait(PATIENCE_S))
            return 0

    def open_hanging(_, path):
        opened.append(io.BufferedReader(Hanging(path)))
        return opened[-1]

    async def read_and_go_on():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        with pytest.raises(DeadlineExceeded, match="disk did not answer"):
            await _read(folder.LocalFolder(str(tmp_path)).chunks(file.as_uri()))
        await asyncio.to_thread(eventually, lambda: opened)
        is_back.set()

    monkeypatch.setattr(folder.LocalFolder, "_open", open_hanging)
    monkeypatch.setattr(uploads, "IDLE_TIMEOUT_S", 1)
    asyncio.run(read_and_go_on())
    eventually(lambda: opened[0].closed)
    assert all(answered)


def test_the_folder_may_itself_be_a_link_but_must_exist(media, disk):
    linked = folder.LocalFolder(str(media.parent / "way-in"))
    for url in (f"{disk}/inner.png", (media.parent / "way-in/inner.png").as_uri()):
        assert asyncio.run(_read(linked.chunks(url))) == PNG
    with pytest.raises(StartupError, match="not a folder"):
        folder.LocalFolder(str(media / "nothing"))
