"""A caller that has a trace of its own, and the gateway's log lines about it."""

import json
import secrets

from tests.support.tiers.cluster import body_of, eventually


class Caller:
    def __init__(self, flags="01"):
        self.trace_id, self.span_id = secrets.token_hex(16), secrets.token_hex(8)
        self.headers = {"traceparent": f"00-{self.trace_id}-{self.span_id}-{flags}"}

    def post(self, server, *messages, path="/v1/chat/completions", **fields):
        return server.http.post(path, json=body_of(messages, fields), headers=self.headers)

    def line(self, server):
        return line_of(server, trace_id=self.trace_id)


def lines_of(server):
    whole = server.tiers[0].log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole if line.startswith("{")]


def line_of(server, **wanted):
    [line] = eventually(lambda: [at for at in lines_of(server) if wanted.items() <= at.items()])
    return line
