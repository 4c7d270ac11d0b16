"""`tandem serve` and `tandem ask`, run as real commands."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.messages import clip, image, scene, user, video
from tests.support.metrics import promtool, samples_in
from tests.support.patience import PATIENT_VARIABLES
from tests.support.tiers.cluster import (
    PATIENCE_S,
    PLAIN_HTTP,
    TANDEM,
    Tiers,
    body_of,
    chunks_of,
    eventually,
    streamed_tokens,
)
from tests.support.tiers.ports import free_ports


def run(*arguments, **options):
    command = [*TANDEM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Serving:
    def __init__(self, process, port, log):
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, **PLAIN_HTTP)

    def wait_until_ready(self):
        eventually(lambda: "Ready: http" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def tier(self, name):
        return next(child for child in self.descendants() if name in child.cmdline())


@contextmanager
def serving(model, folder, *flags, **environment):
    (port, grpc_port), log, scratch = free_ports(2), folder / "log", folder / "tmp"
    scratch.mkdir()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*TANDEM, "serve", model, f"--port={port}", f"--grpc-port={grpc_port}", *flags],
            stderr=output,
            env=os.environ | PATIENT_VARIABLES | {"TMPDIR": str(scratch)} | environment,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield Serving(process, port, log)
    finally:
        process.terminate()
        process.wait(PATIENCE_S)


def test_ctrl_c_in_the_middle_of_an_answer_leaves_no_process_or_file_behind(tiny, tmp_path):
    with serving(tiny, tmp_path, "--served-model-name=mini", TANDEM_MAX_MODEL_LEN="4000") as served:
        served.wait_until_ready()
        assert served.http.get("/v1/models").json()["data"][0]["id"] == "mini"
        assert served.http.get("/ready").json()["max_model_len"] == 4000
        descendants = served.descendants()
        assert len(descendants) == 5, "three tiers and two media workers"

        body = {"messages": [user(image(scene()))], "ignore_eos": True, "stream": True}
        # This is far more than sockets can buffer, so the answer cannot end while nobody reads it.
        body |= {"n": 16, "logprobs": True, "top_logprobs": 20}
        with served.http.stream("POST", "/v1/chat/completions", json=body) as response:
            os.killpg(served.process.pid, signal.SIGINT)
            with suppress(httpx.TransportError):
                assert '"error"' in response.read().decode(), "a cut answer must not look whole"
        assert served.process.wait(PATIENCE_S) == 0
    assert all(map(is_gone, descendants))
    assert not list((tmp_path / "tmp").glob("tandem*"))
    assert "Loading 2 layers" in served.log.read_text()
    assert "Traceback" not in served.log.read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_launcher_while_models_load_leaves_no_process_behind(tiny, tmp_path, stop):
    with serving(tiny, tmp_path) as served:
        descendants = eventually(lambda: len(found := served.descendants()) >= 3 and found)
        served.process.send_signal(stop)
        eventually(lambda: all(map(is_gone, descendants)))
    assert "Traceback" not in served.log.read_text()


@pytest.fixture(scope="module")
def with_two_decoders(tiny, tmp_path_factory):
    """Two tests share it, because it starts slowly. The second test stops it."""
    flags = "--decoders=2", "--api-server-count=2"
    with serving(tiny, tmp_path_factory.mktemp("two"), *flags) as served:
        served.wait_until_ready()
        eventually(lambda: served.http.get("/ready").json()["decoders"] == 2)
        yield served


def test_the_gateways_metrics_show_every_replica(with_two_decoders):
    def replicas(name, text):
        return {each.labels.get("replica") for each in samples_in(text) if each.name == name}

    def whole_text():
        """Returns the metrics once all replicas are in them. The gateway skips a slow replica."""
        text = with_two_decoders.http.get("/metrics").text
        return len(replicas("process_resident_memory_bytes", text)) == 4 and text

    text = eventually(whole_text)
    assert replicas("tandem_gateway_open_requests", text) == {None}
    assert len(replicas("tandem_encoder_queued_tiles", text)) == 1
    assert len(replicas("tandem_decoder_queued_tokens", text)) == 2
    promtool("check", "metrics", text=text)


def test_dead_tiers_are_started_again_and_sigterm_lets_an_answer_end(with_two_decoders, server):
    served, message = with_two_decoders, user(image(scene()))
    expected = server.ask(message, max_tokens=3000).tokens
    served.process.send_signal(signal.SIGUSR1)
    eventually(lambda: served.log.read_text().count(") has queues: ") == 5)

    served.tier("encoder").kill()
    body = body_of([message], {"max_tokens": 3000, "stream": True})
    with served.http.stream("POST", "/v1/chat/completions", json=body) as response:
        descendants = served.descendants()
        assert len(list(served.log.with_name("tmp").glob("*/*/tandem-on-*"))) == 2
        served.process.terminate()
        assert streamed_tokens(chunks_of(response)) == expected
    assert served.process.wait(PATIENCE_S) == 0
    eventually(lambda: all(map(is_gone, descendants)))
    assert "The encoder stopped with signal 9. Starting it again" in served.log.read_text()
    assert "Traceback" not in served.log.read_text()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads /proc")
def test_the_gateway_never_loads_torch(tiers, server):
    server = tiers.gateway(server, is_forked=False)
    server.ask(user(image(scene()), video(clip())), logprobs=True)
    loaded = [Path(f"/proc/{tier.process.pid}/maps").read_text() for tier in server.tiers]
    assert ["libtorch" in libraries for libraries in loaded] == [False, True, True]
    server.tiers[0].stop()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kv-cache-gb=0.0001", "--max-model-len=4096"], "holds 384 tokens. One context"),
        (["--max-model-len=5000"], "5000 is more than the model's context of 4096"),
        (['--media-io-kwargs={"video": {"frames": 2}}'], "Did you mean num_frames?"),
    ],
)
def test_flags_that_cannot_work_end_the_command_with_the_cause(tiny, tmp_path, flags, words):
    with serving(tiny, tmp_path, *flags) as served:
        assert served.process.wait(PATIENCE_S) == 1
    assert words in served.log.read_text() and "Traceback" not in served.log.read_text()


def test_a_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", tiny, f"--port={free_ports(1)[0]}", f"--grpc-port={port}")
    assert result.returncode == 1
    assert f"127.0.0.1:{port}" in result.stderr and "--grpc-port" in result.stderr


def test_ask_starts_the_tiers_and_prints_the_answer_alone_on_stdout(server, tiny, tmp_path):
    photo, movie = tmp_path / "a photo", tmp_path / "名前.mp4"
    scene(80).save(photo, "PNG")
    movie.write_bytes(clip(seed=80))
    flags = ["--model", tiny, "--num-frames=3", "--detail=low", "--max-tokens=9"]
    result = run("ask", "What is this?", photo, movie, *flags, encoding="utf-8")

    parts = image(scene(80), detail="low"), video(clip(seed=80), num_frames=3), "What is this?"
    expected = server.ask(user(*parts), max_tokens=9, ignore_eos=False).text
    assert (result.returncode, result.stdout.splitlines()) == (0, expected.splitlines())
    assert "名前.mp4: 3 frames of 64x64, 48 tokens" in result.stderr
    assert "Stopped at 9 tokens" in result.stderr
    assert '"event"' not in result.stdout + result.stderr, "it must print no request lines"


@pytest.mark.parametrize(
    ("flag", "words"), [("--model=other", "'other' is not served"), ("--dtype=float32", "--dtype")]
)
def test_ask_does_not_ignore_flags_that_a_running_server_cannot_honour(server, flag, words):
    result = run("ask", "Hi", "--server", server.tiers[0].address, flag)
    assert result.returncode and words in result.stderr


def test_ask_names_a_bad_file_and_a_server_that_is_not_there(server, tmp_path):
    (tmp_path / "empty.png").touch()
    bad_file = run("ask", "Hi", "empty.png", "--server", server.tiers[0].address, cwd=tmp_path)
    assert bad_file.returncode == 1 and bad_file.stderr.startswith("Error: empty.png: ")

    nowhere = f"127.0.0.1:{free_ports(1)[0]}"
    no_server = run("ask", "Hi", "--server", nowhere)
    assert no_server.returncode == 1 and f"{nowhere} is unavailable" in no_server.stderr


def _load_for_ever():
    from tandem_decoder.worker.loading import Loader

    def load(*_):
        os.write(2, b"Loading for ever")
        threading.Event().wait()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    Loader.load = load


def test_one_ctrl_c_ends_a_tier_that_is_loading(tiny, tmp_path):
    with Tiers(tmp_path) as tiers:
        decoder = tiers.start("decoder", tiny, prepare=_load_for_ever)
        eventually(lambda: "Loading for ever" in decoder.log.read_text())
        decoder.process.send_signal(signal.SIGINT)
        assert decoder.process.wait(PATIENCE_S) == -signal.SIGINT
