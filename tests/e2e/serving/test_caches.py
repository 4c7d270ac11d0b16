"""What is reused, and what must never be."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tandem_core.v1.gateway_pb2 import Media
from tests.support.media.drawing import encoded
from tests.support.messages import assistant, clip, image, scene, user, video
from tests.support.tiers.inner_calls import lease

RAW = bytes(range(256)) * 49


def tower_runs(server, action):
    before = server.encoder_state().encoded_units
    result = action()
    return server.encoder_state().encoded_units - before, result


def with_palette(picture):
    picture.putpalette(RAW[:768])
    return picture


def test_the_same_video_twice_gives_the_same_answer_and_runs_the_tower_once(server):
    message = user(video(clip(seed=1, frames=50, rate=5)), "What happens?")
    fields = {"media_io_kwargs": {"video": {"num_frames": 50}}, "logprobs": True}
    runs, first = tower_runs(server, lambda: server.ask(message, **fields))
    runs_again, second = tower_runs(server, lambda: server.ask(message, **fields))
    assert (runs, runs_again) == (50, 0)
    assert second.bits == first.bits and second["media"] == first["media"]
    assert second["usage"]["prompt_tokens_details"]["video_tokens"] == 50 * 16


def test_embeddings_are_reused_behind_another_prefix(server):
    picture = image(scene(10))
    server.ask(user(picture))
    runs, reply = tower_runs(server, lambda: server.ask(user("Look: ", picture)))
    assert (runs, reply.cached_tokens) == (0, 0)


def test_requests_for_one_new_video_at_once_share_the_towers_work(server):
    part = video(clip(seed=2), num_frames=20)

    def ask_four():
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda n: server.ask(user(f"{n}", part)), range(4)))

    assert tower_runs(server, ask_four)[0] == 20


def test_overlapping_windows_of_a_video_share_their_frames(server):
    data = clip(seed=3, frames=150)

    def ask_both():
        return [server.ask(user(video(data, fps=2, start_s=s, end_s=s + 10))) for s in (0, 5)]

    runs, (first, second) = tower_runs(server, ask_both)
    assert first["media"][0]["timestamps_s"] == [tick / 2 for tick in range(20)]
    assert second["media"][0]["timestamps_s"] == [tick / 2 for tick in range(10, 30)]
    assert runs == 30


def test_a_follow_up_reuses_the_whole_first_turn(server):
    first = user(image(scene(11)), "What is this?")
    reply = server.ask(first)
    runs, follow_up = tower_runs(server, lambda: server.ask(first, assistant("A."), user("Why?")))
    assert runs == 0 and follow_up.cached_tokens > reply["usage"]["prompt_tokens"] - 16


def test_another_salt_shares_nothing(server):
    message = user(image(scene(12)))
    server.ask(message, cache_salt="ours")
    runs, reply = tower_runs(server, lambda: server.ask(message, cache_salt="theirs"))
    assert (runs, reply.cached_tokens) == (13, 0)


def test_a_source_is_uploaded_once_in_each_namespace(server):
    item = Media(data=encoded(scene(13), "PNG"))
    uploads = []
    for namespace in (b"ours", b"ours", b"theirs"):
        with lease(server, [item, item], namespace=namespace) as (_, uploaded):
            uploads.append(len(uploaded))
    assert uploads == [1, 0, 1]


CLEAR = Image.new("RGBA", (40, 40), (0, 90, 0, 60))
ON_BLACK = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
LOOKALIKES = {
    "red, then blue": [(image(Image.new("RGB", (64, 64), c)), {}) for c in ("red", "blue")],
    "the same bytes in another shape": [
        (image(Image.frombytes("L", size, RAW), detail="low"), {})
        for size in ((56, 224), (224, 56))
    ],
    "grey, then a palette": [
        (image(Image.frombytes("L", (56, 224), RAW)), {}),
        (image(with_palette(Image.frombytes("P", (56, 224), RAW))), {}),
    ],
    "another background": [(image(CLEAR), {}), (image(CLEAR), ON_BLACK)],
    "another pixel limit": [(image(scene(14)), {}), (image(scene(14), max_pixels=40_000), {})],
    "another frame rate": [(video(clip(seed=4), fps=fps, max_frames=4), {}) for fps in (2, 3)],
}


@pytest.mark.parametrize("case", LOOKALIKES)
def test_a_lookalike_is_not_answered_from_the_cache(server, case):
    def ask(variant, salt):
        part, fields = LOOKALIKES[case][variant]
        message = user("Describe the picture. " * 5, part)
        return server.ask(message, logprobs=True, cache_salt=f"{case} {salt}", **fields)

    first, second, cold = ask(0, "warm"), ask(1, "warm"), ask(1, "cold")
    assert first.bits != cold.bits, "the model must tell these apart"
    assert second.cached_tokens > 0, "the prefix cache must be in use"
    assert second.bits == cold.bits
