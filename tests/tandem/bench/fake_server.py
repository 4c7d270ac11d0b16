"""An OpenAI-compatible server that is not Tandem, and behaves as a test tells it to."""

import json
import threading
from contextlib import suppress

from tests.support.servers.loopback import HttpServer, QuietHandler
from tests.support.tiers.cluster import PATIENCE_S

DONE = b"data: [DONE]\n\n"


def event(body):
    return f"data: {json.dumps(body, ensure_ascii=False)}\n\n".encode()


def chunk(finish_reason=None, token_ids=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "token_ids": token_ids}
    return event({"choices": [choice]})


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": counts})


def answer(call):
    tokens = call.body["max_tokens"]
    words = [chunk(content=" word")] * tokens
    call.stream(chunk(role="assistant"), *words, chunk("length"), usage(7, tokens), DONE)


class Call(QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.server.models is None or self.path != "/v1/models":
            self.reply(404, "Not here")
        else:
            self.reply(200, json.dumps({"data": self.server.models}))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            number = len(self.server.calls)
            self.server.calls.append(self)
            self.server.bodies.append(self.body)
        behaviours = self.server.behaviours
        behaviours[min(number, len(behaviours) - 1)](self)

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, *pieces, is_complete=True):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if is_complete:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection = not is_complete

    def hang(self):
        self.server.is_closed.wait(PATIENCE_S)
        self.close_connection = True

    def handle(self):
        with suppress(OSError):  # In some tests the client disconnects on purpose.
            super().handle()


class FakeServer(HttpServer):
    """Call n is handled by `behaviours[n]`. The last behaviour handles all later calls."""

    def __init__(self, tls=None):
        super().__init__(Call, tls)
        self.models = [{"id": "other", "owned_by": "somebody"}]
        self.behaviours, self.calls, self.bodies = [answer], [], []
        self.lock = threading.Lock()
