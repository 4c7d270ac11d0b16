"""Client and AsyncClient. Every test runs on both."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import ExifTags, Image

import tandem
from tandem import Media, Message
from tandem.client import sources
from tests.support.messages import assistant, clip, image, scene, user, video
from tests.support.tiers.cluster import eventually
from tests.support.tiers.cues import holding
from tests.support.tiers.ports import free_ports

USUAL = {"max_tokens": 24, "ignore_eos": True}
LONG = {"max_tokens": 3500, "ignore_eos": True, "cache_salt": "never ends"}


@pytest.fixture(autouse=True)
def _long_answers_never_end():
    with holding(LONG["cache_salt"]):
        yield


class BlockingAsyncClient:
    """Wraps an AsyncClient in blocking methods. Each call runs in a new event loop."""

    def __init__(self, address, **settings):
        self._client = tandem.AsyncClient(address, **settings)

    def __getattr__(self, method):
        async def call(*arguments, **options):
            async with self._client:
                return await getattr(self._client, method)(*arguments, **options)

        return lambda *arguments, **options: asyncio.run(call(*arguments, **options))


@pytest.fixture(params=[tandem.Client, BlockingAsyncClient], ids=["blocking", "asyncio"])
def connect(request):
    return request.param


@pytest.fixture
def any_client(connect, server):
    return connect(server.tiers[0].address)


def tokens(answer):
    return list(answer.choices[0].token_ids)


def test_a_path_bytes_and_a_pil_image_give_the_answer_that_http_does(any_client, server, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scene(100).save(path := tmp_path / "图.jpg", exif=exif)
    expected = server.ask(user(image(path.read_bytes()), "What is this?"))
    for given in (path, str(path), path.read_bytes(), Image.open(path), Media(path)):
        answer = any_client.ask("What is this?", given, **USUAL)
        assert (answer.text, tokens(answer)) == (expected.text, expected.tokens)
    assert answer.usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert answer.media == (
        tandem.MediaReport(
            kind="image", tokens=208, width=192, height=256, timestamps_s=(), duration_s=None
        ),
    )
    assert (answer.finish_reason, answer.fingerprint) == (
        "length",
        any_client.describe().fingerprint,
    )
    assert answer.timings.keys() == expected["timings"].keys()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "HSV", "YCbCr"])
def test_a_pil_image_of_any_mode_is_seen_in_its_colours(client, mode):
    picture = scene(101).convert(mode)
    assert client.ask("", picture, **USUAL).choices == (
        client.ask("", picture.convert("RGB"), **USUAL).choices
    )


def test_a_conversation_and_its_options_mean_what_they_do_over_http(any_client, server):
    sampling = {"temperature": 0.9, "seed": 1, "top_k": 40, "logprobs": True, "top_logprobs": 2}
    sampling |= {"logit_bias": {70: 2}, "stop": "zz", "n": 2, **USUAL}
    conversation = [
        Message("system", "Be brief."),
        Message("user", "First ", Media(clip(), num_frames=2, end_s=1), " then ", clip(seed=1)),
        Message("assistant", "Two clips."),
        Message("user", "And this?"),
    ]
    answer = any_client.ask(conversation, scene(102), fps=3, detail="low", **sampling)
    expected = server.ask(
        {"role": "system", "content": "Be brief."},
        user("First ", video(clip(), num_frames=2, end_s=1), " then ", video(clip(seed=1), fps=3)),
        assistant("Two clips."),
        user(image(scene(102), detail="low"), "And this?"),
        **sampling,
    )
    for ours, theirs in zip(answer.choices, expected["choices"], strict=True):
        assert list(ours.token_ids) == theirs["token_ids"]
        assert [[top.logprob for top in token.top] for token in ours.logprobs] == [
            [top["logprob"] for top in token["top_logprobs"]]
            for token in theirs["logprobs"]["content"]
        ]
    counted = any_client.tokenize(conversation, scene(102), fps=3, detail="low")
    assert (list(counted.token_ids), counted.media) == (expected["prompt_token_ids"], answer.media)
    assert [item.duration_s for item in counted.media] == [2, 2, None]


def test_a_list_of_pictures_is_a_video(any_client):
    [seen] = any_client.tokenize("", Media([scene(1), scene(2), scene(3)], fps=0.5)).media
    assert (seen.kind, seen.timestamps_s) == ("video", (0, 2, 4))


def test_a_schema_is_enforced(any_client):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": [1, "é"]}}}
    assert any_client.ask("Hi", response_format=schema).text.replace(" ", "") == '[1,"é"]'


def test_threads_that_send_one_large_file_together_upload_it_once(
    any_client, connect, tmp_path, monkeypatch
):
    picture = Image.frombytes("RGB", (1500, 1000), os.urandom(4_500_000))
    picture.save(path := tmp_path / "large.bmp")
    sent, chunks = [], sources.Upload.chunks
    monkeypatch.setattr(
        sources.Upload, "chunks", lambda self: (sent.append(len(c)) or c for c in chunks(self))
    )

    def ask(number):
        return any_client.ask(f"Question {number}", path, detail="low", **USUAL).choices

    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(ask, range(6)))
    assert together == [ask(number) for number in range(6)]
    assert (sum(sent), max(sent)) == (path.stat().st_size, 256 * 1024)


def test_a_file_that_is_rewritten_is_read_again(client, tmp_path, monkeypatch):
    path = tmp_path / "camera.bmp"
    for min_age_s in (sources._MIN_AGE_TO_CACHE_S, 0):
        monkeypatch.setattr(sources, "_MIN_AGE_TO_CACHE_S", min_age_s)
        for picture in (scene(103), scene(104)):
            picture.save(path)
            os.utime(path, (0, 0))
            assert client.ask("", path, **USUAL).choices == client.ask("", picture, **USUAL).choices


@pytest.mark.parametrize(("damage", "words"), [(os.unlink, "No such"), (os.truncate, "shorter")])
def test_the_error_names_a_file_that_is_damaged_before_its_upload(
    any_client, tmp_path, monkeypatch, damage, words
):
    (path := tmp_path / "gone.png").write_bytes(os.urandom(99))
    chunks = sources.Upload.chunks
    arguments = (path, 5) if damage is os.truncate else (path,)
    monkeypatch.setattr(sources.Upload, "chunks", lambda self: damage(*arguments) or chunks(self))
    with pytest.raises(tandem.InvalidMedia, match=f"gone.png: .*{words}"):
        any_client.ask("Hi", path)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        (["Hi", "missing.png"], {}, tandem.InvalidMedia, "missing.png: .* No such file"),
        (["Hi", "."], {}, tandem.InvalidMedia, "a folder"),
        (["Hi", b"text"], {}, tandem.InvalidMedia, r"messages\[0\].parts\[0\]: "),
        (["Hi", Media(b"", name="cat")], {}, tandem.InvalidMedia, "cat: .*empty"),
        (["Hi", [scene(), scene()]], {}, tandem.InvalidRequest, "several items or one video"),
        (["Hi", 7], {}, tandem.InvalidRequest, "not int"),
        (["Hi", Media(b"x", frames=2)], {}, tandem.InvalidRequest, "Did you mean"),
        ([scene(), "Hi"], {}, tandem.InvalidRequest, "Media goes after it"),
        ([[7]], {}, tandem.InvalidRequest, "tandem.Message or a dict"),
        (["\ud83d"], {}, tandem.InvalidRequest, r"messages\[0\]"),
        (["Hi"], {"max_token": 1}, tandem.InvalidRequest, "Did you mean max_tokens"),
        (["Hi"], {"max_tokens": "many"}, tandem.InvalidRequest, "max_tokens has an unusable"),
        (["Hi"], {"detail": "fine"}, tandem.InvalidRequest, "detail has an unusable"),
        (["Hi"], {"temperature": -1}, tandem.InvalidRequest, "temperature must be 0 or more"),
        (["Hi"], {"max_tokens": 5000}, tandem.ContextLengthExceeded, "holds 4096"),
        (["Hi"], {"model": "other"}, tandem.ModelNotFound, "'other' is not served"),
        (["Hi"], {"timeout": 0.02, **LONG}, tandem.DeadlineExceeded, "in time"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_errors_have_a_type_and_name_the_cause(any_client, arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        any_client.ask(*arguments, **options)


def test_a_server_that_is_not_there_and_a_clients_own_deadline(connect, server):
    with pytest.raises(tandem.Unavailable) as caught:
        connect(f"127.0.0.1:{free_ports(1)[0]}").ask("Hi")
    assert (caught.value.code, caught.value.retry_after_s) == ("unavailable", 1)
    with pytest.raises(tandem.InvalidRequest, match="gRPC address"):
        connect(server.url)
    no_time = connect(server.tiers[0].address, timeout=0)
    with pytest.raises(tandem.DeadlineExceeded):
        no_time.ask("Hi", **LONG)
    assert no_time.ask("Hi", timeout=float("inf"), **USUAL).usage.completion_tokens == 24


def test_a_stream_adds_up_to_its_answer_and_leaving_it_cancels(client, server):
    stream = client.stream("Hi", scene(105), **USUAL)
    assert "".join(delta.text for delta in stream) == stream.answer.text
    assert stream.answer.choices == client.ask("Hi", scene(105), **USUAL).choices

    before, threads = server.decoder_state().generated_tokens, threading.active_count()
    for _ in client.stream("Hi", **LONG):
        break
    closed = client.stream("Hi", **LONG)
    for _ in closed:
        threading.Thread(target=closed.close).start()
    eventually(lambda: server.holds_nothing() and threading.active_count() <= threads)
    assert server.decoder_state().generated_tokens - before < LONG["max_tokens"]
    with pytest.raises(RuntimeError, match="read to its end"):
        closed.answer  # noqa: B018


def test_an_async_stream_adds_up_to_its_answer_and_leaving_it_cancels(client, server):
    async def run():
        async with tandem.AsyncClient(client.address) as shared:
            stream = shared.stream("Hi", scene(105), **USUAL)
            assert "".join([delta.text async for delta in stream]) == stream.answer.text
            assert stream.answer.choices == client.ask("Hi", scene(105), **USUAL).choices

            async with shared.stream("Hi", **LONG) as left:
                await anext(aiter(left))
            async for _ in (closed := shared.stream("Hi", **LONG)):
                await closed.close()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(shared.ask("Hi", **LONG), 0.05)
            await asyncio.to_thread(eventually, server.holds_nothing)

    before = server.decoder_state().generated_tokens
    asyncio.run(run())
    assert server.decoder_state().generated_tokens - before < LONG["max_tokens"]


def test_closing_a_client_during_a_stream_raises(client):
    async def run():
        shared = tandem.AsyncClient(client.address)
        async for _ in shared.stream("Hi", **LONG):
            await shared.close()

    with pytest.raises(tandem.Unavailable):
        asyncio.run(run())
    with pytest.raises(tandem.Unavailable):
        for _ in client.stream("Hi", **LONG):
            client.close()


def test_a_sampling_of_zero_means_unset(any_client):
    expected = any_client.tokenize("Hi", clip())
    assert any_client.tokenize("Hi", clip(), sampling=0) == expected
    assert any_client.tokenize("Hi", Media(clip(), sampling=0)) == expected


def test_importing_it_loads_no_torch():
    program = "import sys; from tandem import *; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_launch_starts_the_tiers_from_any_thread_and_stops_them(tiny, client):
    def script():
        with tandem.launch(tiny, max_model_len=999, mm_processor_kwargs={"num_frames": 1}) as own:
            started = set(psutil.Process().children()) - others
            assert own.describe().max_model_len == 999
            return own.ask("Hi", clip(), **USUAL), started

    others = set(psutil.Process().children())
    with ThreadPoolExecutor(1) as thread:
        answer, started = thread.submit(script).result()
    assert answer.choices == client.ask("Hi", clip(), num_frames=1, **USUAL).choices
    assert len(started) == 3 and not any(process.is_running() for process in started)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"max_len": 9}, "Did you mean max_model_len"), ({"dtype": "int3"}, "dtype='int3': ")],
)
def test_launch_refuses_a_bad_flag_before_starting_anything(tiny, settings, words):
    with pytest.raises(tandem.StartupError, match=words), tandem.launch(tiny, **settings):
        pass
