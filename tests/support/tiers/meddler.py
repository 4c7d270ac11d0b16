"""An encoder that passes calls on to a real one, and lets a test alter or delay the replies."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from tandem_core.v1 import encoder_pb2_grpc


class Meddler(encoder_pb2_grpc.EncoderServicer):
    def __init__(self, encoder):
        self._real = encoder_pb2_grpc.EncoderStub(encoder.channel)
        self._server = grpc.server(ThreadPoolExecutor(32))
        encoder_pb2_grpc.add_EncoderServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.behave()

    def behave(self):
        """Each hook takes the stream of real replies, and returns the stream to send."""
        self.on_encode = self.on_fetch = iter

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(grace=None)

    def DescribeEncoder(self, request, context):
        [reply] = _relay(lambda: [self._real.DescribeEncoder(request)], context)
        return reply

    def Encode(self, requests, context):
        return self._pass_on(self._real.Encode(_until_cancelled(requests)), self.on_encode, context)

    def Fetch(self, request, context):
        return self._pass_on(self._real.Fetch(request), self.on_fetch, context)

    def _pass_on(self, call, hook, context):
        if not context.add_callback(call.cancel):
            call.cancel()
        return _relay(lambda: hook(call), context)


def _relay(replies, context):
    try:
        yield from replies()
    except grpc.RpcError as error:
        context.set_trailing_metadata(error.trailing_metadata() or ())
        context.abort(error.code(), error.details())


def _until_cancelled(requests):
    try:
        yield from requests
    except grpc.RpcError:
        return
