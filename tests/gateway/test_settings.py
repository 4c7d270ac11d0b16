"""The gateway's flags for the model's names and for the number of media items."""

import subprocess

import pytest

import tandem
from tests.support.media.drawing import encoded
from tests.support.messages import clip, image, scene, user, video
from tests.support.tiers.cluster import PATIENCE_S, TANDEM
from tests.support.tiers.forking import WithEnvironment


@pytest.fixture(scope="module")
def limited(tiers, _server):
    flags = {"served_model_name": "a,b", "served_model_aliases": "c, d/e", "log_level": "error"}
    flags |= {"max_images": 2, "max_videos": 0}
    return tiers.gateway(_server, prepare=WithEnvironment({"VLLM_API_KEY": "secret"}), **flags)


def test_every_name_is_listed_and_answers_have_the_first(limited):
    assert [each["id"] for each in limited.http.get("/v1/models").json()["data"]] == [
        "a,b",
        "c",
        "d/e",
    ]
    assert limited.http.get("/v1/models/d/e").json()["id"] == "d/e"
    assert limited.ask(user("Hi"), model="d/e")["model"] == "a,b"
    assert limited.post(user("Hi"), model="a").status_code == 404


def test_a_command_may_name_the_model_by_an_alias(limited):
    ask = [*TANDEM, "ask", "Hi", "--max-tokens=1", f"--server={limited.tiers[0].address}"]
    subprocess.run([*ask, "--model=c"], check=True, timeout=PATIENCE_S)


def test_items_are_counted_by_kind_also_when_only_their_bytes_tell_it(limited):
    two = image(scene(1), detail="low"), image(scene(2), detail="low")
    assert len(limited.ask(user(*two))["media"]) == 2
    assert "at most 2 images" in limited.post(user(*two), user(two[0])).text
    assert "at most 0 videos" in limited.post(user(video(clip()))).text
    pages = encoded(scene(1), "TIFF", save_all=True, append_images=[scene(2), scene(3)])
    with tandem.Client(limited.tiers[0].address) as client:
        for call, file in ((client.ask, clip()), (client.tokenize, pages)):
            with pytest.raises(tandem.MediaTooLarge, match="takes at most"):
                call("Hi", file, detail="low")


def test_a_key_that_is_set_only_for_vllm_is_warned_of_at_any_log_level(limited):
    log = limited.tiers[0].log.read_text()
    assert "THIS SERVER IS OPEN" in log and "secret" not in log
