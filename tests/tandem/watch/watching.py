"""Runs `tandem watch`, receives its webhook, and scripts the answers to its alerts."""

import json
import math
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import pairwise

import pytest

from tests.support.patience import PATIENCE_S, eventually
from tests.support.servers.loopback import HttpServer, QuietHandler
from tests.tandem.batch import jobs

ALERT = "person=Is there a person?"


def command(*sources, **flags):
    words = jobs.command(*sources, **{"window": 1} | flags)
    words[words.index("batch")] = "watch"
    return words


def lines(path, source=None):
    """The whole lines so far."""
    found = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [line for line in found if source is None or line["source"].endswith(source)]


def kinds(path, source=None):
    return [line.get("skipped", "answered") for line in lines(path, source)]


def assert_every_second_has_one_line(found):
    assert found[0]["start_s"] == 0
    for earlier, later in pairwise(found):
        assert later["start_s"] == pytest.approx(earlier["end_s"], abs=0.002), found


class Running(subprocess.Popen):
    def __init__(self, log, *sources, patch=None, **flags):
        """`patch` is Python code that runs before the command."""
        self._log, words = log, command(*sources, **flags)
        if patch:
            code = f"{patch}\nfrom tandem.cli import commands\ncommands()"
            words[: words.index("watch")] = [sys.executable, "-c", code]
        with log.open("a") as file:
            super().__init__(
                words,
                stderr=file,
                # A shell's background jobs ignore SIGINT, and this process could inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        def holds():
            assert self.poll() is None, self.log
            return condition()

        return eventually(holds)

    def stop(self, number=signal.SIGINT):
        self.send_signal(number)
        assert self.wait(PATIENCE_S) == 0, self.log


def script_alerts(proxy, probability):
    """The tiny model knows neither yes nor no. `probability` is called for each alert's answer."""

    def change(response):
        if response.delta.logprobs and call.is_new:
            yes, token = probability(), response.delta.logprobs[0]
            del token.top[:]
            for number, piece, share in ((1, b"Yes", yes), (2, b"No", 1 - yes)):
                token.top.add(token_id=number, piece=piece, logprob=math.log(share))
            token.chosen.CopyFrom(token.top[0])
            call.is_new = False
        elif response.HasField("started"):
            call.is_new = True

    call = threading.local()
    proxy.on_response = change


@contextmanager
def webhook(status=200):
    """`status` may be changed. `events` has the accepted bodies, and `refused` the others."""

    class Handler(QuietHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), server.status
            (server.events if status == 200 else server.refused).append(json.loads(body))
            self.send_response(status)
            self.end_headers()

    with HttpServer(Handler) as server:
        server.status, server.events, server.refused = status, [], []
        server.url += "/hooks/s3cret"
        yield server
