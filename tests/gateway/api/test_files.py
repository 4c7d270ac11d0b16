"""/v1/files: upload once, then name the file."""

import os
import socket
import time

import openai
import pytest

from tests.support.media.drawing import encoded
from tests.support.messages import clip, data_url, image, scene, user, video
from tests.support.tiers.cluster import eventually

PNG = encoded(scene(95), "PNG")


def named(file_id=None, **fields):
    return {"type": "file", "file": {"file_id": file_id, **fields}}


def upload(server, data, name="a.png", **fields):
    return server.http.post("/v1/files", files={"file": (name, data)}, data=fields)


def test_a_named_file_gives_the_answer_of_the_same_bytes_inline(api, server):
    photo = api.files.create(file=("图 1.png", PNG), purpose="vision")
    movie = api.files.create(file=clip(seed=95), purpose="user_data")
    assert (photo.filename, photo.bytes, photo.purpose) == ("图 1.png", len(PNG), "vision")
    assert api.files.retrieve(photo.id) == photo

    options = {"detail": "low", "num_frames": 3}
    by_id = server.ask(user(named(photo.id, **options), named(movie.id, **options)))
    inline = server.ask(user(image(PNG, detail="low"), video(clip(seed=95), num_frames=3)))
    assert (by_id.tokens, by_id["media"]) == (inline.tokens, inline["media"])

    assert api.files.delete(photo.id).deleted
    assert server.refusal(user(named(photo.id)), status=404)["code"] == "file_not_found"


@pytest.mark.parametrize("spelled", [data_url(PNG), data_url(PNG).partition(",")[2]], ids=len)
def test_file_data_is_a_data_url_or_bare_base64(server, spelled):
    assert server.ask(user(named(file_data=spelled))).tokens == server.ask(user(image(PNG))).tokens


def test_a_file_that_is_not_media_is_called_by_its_name(server):
    file = upload(server, b"Dear diary", "<b>notes.txt").json()
    assert server.refusal(user(named(file["id"])))["message"].startswith("<b>notes.txt: ")
    assert "either file_id or file_data" in server.refusal(user(named()))["message"]


def test_the_store_is_bounded_and_gives_up_no_file_to_make_room(cramped):
    api = openai.OpenAI(base_url=f"{cramped.url}/v1", api_key="unused", max_retries=0)
    with pytest.raises(openai.BadRequestError, match="1,000,000 bytes"):
        api.files.create(file=bytes(1_000_001), purpose="vision")
    large = api.files.create(file=os.urandom(950_000), purpose="vision")  # Past --max-body-mb.
    with pytest.raises(openai.RateLimitError, match="--files-gb") as caught:
        api.files.create(file=PNG, purpose="vision")
    assert int(caught.value.response.headers["retry-after"]) > 0
    api.files.delete(large.id)
    api.files.delete(api.files.create(file=bytes(1_000_000), purpose="vision").id)


def test_each_key_leaves_room_for_the_others(tiers, server):
    def send(key, size):
        shared.http.headers["Authorization"] = f"Bearer {key}"
        return upload(shared, bytes(size))

    shared = tiers.gateway(server, api_key="alice,bob", files_gb=0.001)
    assert "limit of 750,000 bytes" in send("alice", 750_001).text
    first = send("alice", 750_000).json()
    refused = send("alice", 1)
    assert refused.status_code == 429 and "This API key's 750,000 bytes" in refused.text
    assert [send("bob", size).status_code for size in (187_501, 187_500)] == [429, 200]
    assert send("alice", 1).status_code == 429
    assert shared.http.delete(f"/v1/files/{first['id']}").is_success
    assert send("alice", 600_000).is_success
    shared.tiers[0].stop()


def test_an_abandoned_upload_gives_its_room_back(cramped):
    def has_room():
        if (response := upload(cramped, bytes(600_000))).is_success:
            cramped.http.delete(f"/v1/files/{response.json()['id']}")
        return response.is_success

    def is_stored():
        files = cramped.tiers[0].flags["spool_dir"].glob("*/file-*")
        return any(file.stat().st_size > 450_000 for file in files)

    with socket.create_connection(("127.0.0.1", cramped.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/files HTTP/1.1\r\nHost: tandem\r\nContent-Length: 900000\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + bytes(500_000)
        )
        eventually(is_stored)
        assert not has_room()
    eventually(has_room)


def test_a_file_expires_when_it_was_told_to_or_when_left_unused(api, tiers, server, tmp_path):
    chosen = api.files.create(
        file=PNG, purpose="vision", expires_after={"anchor": "created_at", "seconds": 1}
    )
    usual = api.files.create(file=PNG, purpose="vision")
    assert usual.expires_at == pytest.approx(time.time() + 3600, abs=60)

    brief = tiers.gateway(server, files_ttl=0.3, spool_dir=tmp_path)
    idle = upload(brief, PNG).json()
    eventually(lambda: not list(tmp_path.glob("*/*")))
    assert "expired" in brief.refusal(user(named(idle["id"])), status=404)["message"]
    brief.tiers[0].stop()

    eventually(lambda: server.http.get(f"/v1/files/{chosen.id}").status_code == 404)
    eventually(lambda: time.time() > usual.expires_at - 3600 + 1)
    server.ask(user(named(usual.id)))
    assert api.files.retrieve(usual.id).expires_at > usual.expires_at


FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nx\r\n'


@pytest.mark.parametrize(
    ("request_fields", "words"),
    [
        ({"json": {}}, "must be multipart/form-data"),
        ({"files": {"upload": b"x"}}, "no part called file"),
        ({"files": {"upload": bytes(99_999)}}, "Is that part called file?"),
        ({"files": {"file": b""}}, "empty"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "two files"),
        ({"files": {"file": b"x"}, "data": {"porpoise": "a"}}, "Did you mean purpose?"),
        ({"files": {"file": b"x"}, "data": {"expires_after[seconds]": 0}}, "expires_after"),
        ({"headers": FORM, "content": PART}, "cut short"),
        ({"headers": FORM, "content": b"--b\r\n: \r\n"}, "not a valid multipart form"),
        ({"headers": FORM, "content": b"--b\r\nA: b\r\n\r\nx\r\n--b--"}, "no Content-Disposition"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_form_is_a_400_that_names_the_cause(server, request_fields, words):
    response = server.http.post("/v1/files", **request_fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
