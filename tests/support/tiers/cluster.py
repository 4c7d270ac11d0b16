"""Tiers as real processes, started by their own commands and wired up as a test needs."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import httpx

from tandem_core.rpc.channels import channel_options
from tandem_core.v1 import decoder_pb2, decoder_pb2_grpc, encoder_pb2, encoder_pb2_grpc
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tests.support.patience import LONGEST_TEST_S, PATIENCE_S, PATIENT_VARIABLES, eventually
from tests.support.tiers import cues
from tests.support.tiers.forking import Forked
from tests.support.tiers.ports import free_ports

TANDEM = [sys.executable, "-m", "tandem"]
# For httpx. With an empty SSL context, a client does not load all the system's certificates.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def connect(address):
    return grpc.insecure_channel(address, channel_options(PATIENCE_S))


def plain_get(url):
    return httpx.get(url, timeout=PATIENCE_S, **PLAIN_HTTP)


class Tier:
    def __init__(self, name, model, log, prepare=None, is_forked=True, **flags):
        """A tier that is not forked imports everything anew, and takes no cues."""
        own_port = "grpc_port" if name == "gateway" else "port"
        self.flags = {own_port: free_ports(1)[0]} | flags
        self.address, self.log = f"{flags.get('host', '127.0.0.1')}:{self.flags[own_port]}", log
        arguments = []
        for key, value in self.flags.items():
            flag = f"--{key.replace('_', '-')}"
            arguments.append(flag if value is True else f"{flag}={value}")
        self.name, self._prepare, self.is_forked = name, prepare, is_forked
        self._arguments = [name, str(model), *arguments, "--exit-with-stdin"]
        self.channel = connect(self.address)
        log.touch()
        self.start()

    def start(self):
        if self.is_forked:
            self.process = Forked(self._arguments, self.flags, self.log, self._prepare)
            return
        command, variables = [*TANDEM, *self._arguments], os.environ | PATIENT_VARIABLES
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stderr=log, env=variables
            )

    def wait_until_listening(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()
            try:
                self.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=PATIENCE_S)
            except grpc.RpcError:
                return False
            return True

        eventually(listens)

    def state(self):
        if self.name == "encoder":
            describe = encoder_pb2_grpc.EncoderStub(self.channel).DescribeEncoder
            return describe(encoder_pb2.DescribeEncoderRequest(), timeout=PATIENCE_S)
        describe = decoder_pb2_grpc.DecoderStub(self.channel).DescribeDecoder
        return describe(decoder_pb2.DescribeDecoderRequest(), timeout=PATIENCE_S)

    def dump(self):
        """The queues and stacks that the tier prints at SIGUSR1."""
        start = len(self.log.read_text())
        self.process.send_signal(signal.SIGUSR1)
        return eventually(
            lambda: "Thread MainThread" in (new := self.log.read_text()[start:]) and new
        )

    def holds_nothing(self):
        state = self.state()
        if self.name == "encoder":
            return not (state.open_requests or state.open_leases or state.queued_units)
        held = state.used_blocks, state.reserved_embedding_bytes, state.queued_tokens
        return not (state.open_requests or any(held))

    def stop(self):
        self.process.stdin.close()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait(PATIENCE_S)


@dataclass
class Reply:
    body: dict

    def __getitem__(self, key):
        return self.body[key]

    @property
    def choice(self):
        return self.body["choices"][0]

    @property
    def text(self):
        return self.choice["message"]["content"]

    @property
    def tokens(self):
        return self.choice["token_ids"]

    @property
    def bits(self):
        """The results that must not depend on the batch. JSON carries each float exactly."""
        return self.tokens, self.choice["logprobs"]

    @property
    def cached_tokens(self):
        return self.body["usage"]["prompt_tokens_details"]["cached_tokens"]


class Server:
    """A gateway and the tiers behind it."""

    def __init__(self, model, gateway, encoder, decoder):
        self.model, self.tiers = model, (gateway, encoder, decoder)
        self.url = f"http://127.0.0.1:{gateway.flags['port']}"
        self.http = httpx.Client(base_url=self.url, timeout=LONGEST_TEST_S, **PLAIN_HTTP)
        self.gateway = GatewayStub(gateway.channel)
        self.encoder = encoder_pb2_grpc.EncoderStub(encoder.channel)
        self.decoder = decoder_pb2_grpc.DecoderStub(decoder.channel)

    def wait_until_ready(self):
        for tier in self.tiers:
            tier.wait_until_listening()
        eventually(lambda: self.http.get("/ready").is_success)

    def post(self, *messages, **fields):
        return self.http.post("/v1/chat/completions", json=body_of(messages, fields))

    def ask(self, *messages, **fields):
        response = self.post(*messages, **fields)
        assert response.is_success, response.text
        return Reply(response.json())

    def refusal(self, *messages, status=400, **fields):
        response = self.post(*messages, **fields)
        assert response.status_code == status, response.text
        return response.json()["error"]

    @contextmanager
    def stream(self, *messages, **fields):
        body = body_of(messages, fields | {"stream": True})
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.is_success, response.read()
            yield chunks_of(response)

    def encoder_state(self):
        return self.tiers[1].state()

    def decoder_state(self):
        return self.tiers[2].state()

    def holds_nothing(self):
        return all(tier.holds_nothing() for tier in self.tiers[1:])


def body_of(messages, fields):
    usual = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    return {"messages": list(messages), **usual, **fields}


@contextmanager
def over_http(server, message, **fields):
    """Sends a request, reads nothing, and hangs up at the end."""
    body = json.dumps(body_of([message], fields)).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: tandem\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        yield connection


def chunks_of(response):
    lines = (line for line in response.iter_lines() if line.startswith("data: {"))
    return (json.loads(line.removeprefix("data: ")) for line in lines)


def streamed_tokens(chunks):
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


class Tiers:
    """Starts tiers. At the end it stops them, and checks that none has logged a traceback."""

    def __init__(self, logs):
        self._logs, self._started = logs, []

    def start(self, name, model, **flags):
        log = self._logs / f"{len(self._started)}-{name}.log"
        self._started.append(Tier(name, model, log, **flags))
        return self._started[-1]

    def gateway(self, behind, **flags):
        """Another gateway for a server's encoder and decoder."""
        _, encoder, decoder = behind.tiers
        wiring = {"port": free_ports(1)[0], "encoder": encoder.address, "decoder": decoder.address}
        gateway = self.start("gateway", behind.model, **wiring | flags)
        server = Server(behind.model, gateway, encoder, decoder)
        server.wait_until_ready()
        return server

    def server(self, model, encoder, *, through=None, gateway_flags=None, **decoder_flags):
        """`through` is an address to reach the encoder by, in place of its own."""
        address = through or encoder.address
        decoder = self.start("decoder", model, encoder=address, **decoder_flags)
        [port] = free_ports(1)
        wiring = {"port": port, "encoder": address, "decoder": decoder.address}
        gateway = self.start("gateway", model, **wiring, **gateway_flags or {})
        server = Server(model, gateway, encoder, decoder)
        server.wait_until_ready()
        eventually(lambda: not decoder.is_forked or cues.uses(decoder, encoder))
        return server

    def before(self, model, encoder, decoders, **flags):
        """A gateway for several decoders, once it uses them all."""
        wiring = {"encoder": encoder.address, "decoder": ",".join(d.address for d in decoders)}
        gateway = self.start("gateway", model, port=free_ports(1)[0], **wiring, **flags)
        server = Server(model, gateway, encoder, decoders[0])
        server.wait_until_ready()
        eventually(lambda: server.http.get("/ready").json().get("decoders") == len(decoders))
        return server

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(Tier.stop, self._started))
        for tier in self._started:
            assert "Traceback" not in tier.log.read_text(), tier.log.read_text()
