"""A proxy for the gateway, with hooks that let a test delay, fail or change a call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc.status_pb2 import Status

from tandem_core.errors import TandemError
from tandem_core.v1 import gateway_pb2_grpc


class GatewayProxy(gateway_pb2_grpc.GatewayServicer):
    def __init__(self, real, socket=None):
        # Runs before each Chat call about a file, with the file's name. It may block or raise.
        self.before = lambda name, context: None
        self.on_response = lambda response: None
        self.requested_files = []  # The file name of each Chat call.
        self.uploads, self.in_flight = 0, 0
        self._real, self._lock = real, threading.Lock()
        # Without this option, gRPC would end a long-held call for its client's keepalive pings.
        options = [("grpc.http2.max_ping_strikes", 0)]
        self._server = grpc.server(ThreadPoolExecutor(80), options=options)
        gateway_pb2_grpc.add_GatewayServicer_to_server(self, self._server)
        port = self._server.add_insecure_port(f"unix:{socket}" if socket else "127.0.0.1:0")
        self.address = f"unix:{socket}" if socket else f"127.0.0.1:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(grace=None)

    def DescribeModel(self, request, context):
        return self._real.DescribeModel(request)

    def Tokenize(self, requests, context):
        return self._relay(self._real.Tokenize, requests, context)

    def Chat(self, requests, context):
        first = next(requests)
        if name := Path(first.completion.messages[-1].parts[0].media.name).name:
            with self._track_call(name, context):
                self.before(name, context)
        yield from self._relay(self._real.Chat, chain([first], requests), context)

    @contextmanager
    def _track_call(self, name, context):
        with self._lock:
            self.requested_files.append(name)
            self.in_flight += 1
        try:
            yield
        except TandemError as error:
            details = Any()
            details.Pack(error.to_proto())
            status = Status(code=error.grpc_status.value[0], details=[details])
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(error.grpc_status, str(error))
        finally:
            with self._lock:
                self.in_flight -= 1

    def _relay(self, method, requests, context):
        call = method(_until_cancelled(requests))
        if not context.add_callback(call.cancel):
            call.cancel()
        try:
            for response in call:
                self.uploads += response.HasField("upload")
                self.on_response(response)
                yield response
        except grpc.RpcError as error:
            context.set_trailing_metadata(error.trailing_metadata() or ())
            context.abort(error.code(), error.details())


def hang(context):
    """Blocks until the client cancels the call or its deadline passes."""
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()


def _until_cancelled(requests):
    try:
        yield from requests
    except grpc.RpcError:
        return
