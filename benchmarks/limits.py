"""Checks what large requests cost a gateway. Linux only.

    python -m benchmarks.limits [refusals] [memory] [growth]

`refusals` sends requests that are far past a limit. `memory` sends more large files at once than
--max-inflight-mb holds. `growth` sends requests of a large usual size, and of ten times that size.
The gateway runs under a cap on its memory. "Stall" is the longest wait for /health meanwhile.
Exits with 1 if a figure misses its goal.
"""

import argparse
import base64
import json
import resource
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from benchmarks.common.served import Served, serving
from tandem_core.v1.gateway_pb2 import ChatRequest
from tests.support.media.drawing import encoded
from tests.support.messages import sampled, scene, user
from tests.support.models import tiny_model

MB = 10**6
INFLIGHT_MB = 1024
MEMORY_CAP_MB = 3000
TIME_CAP_S = 60
LONGEST_STALL_S, LONGEST_REFUSAL_S, LARGEST_GROWTH = 0.5, 1.0, 20
PNG = encoded(scene(size=(64, 64)), "PNG")
HI = [user("Hi")]

Send = Callable[[Served], str]


class Cost(NamedTuple):
    outcomes: str
    seconds: float
    cpu_s: float
    megabytes: float
    stall_s: float


def exchange(request: bytes, served: Served) -> str:
    """Returns the HTTP status as soon as it comes, even if the request is still being sent."""

    def send() -> None:
        with suppress(OSError):
            connection.sendall(request)

    port = int(served.url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), TIME_CAP_S) as connection:
        (sending := threading.Thread(target=send)).start()
        status = connection.recv(12)[9:].decode()
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        sending.join()
    return status


def raw_post(body: bytes, path: str = "/tokenize") -> Send:
    head = f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return partial(exchange, head.encode() + b"\r\n\r\n" + body)


def post(path: str = "/tokenize", **fields: Any) -> Send:
    return raw_post(json.dumps({"messages": HI} | fields).encode(), path)


def chat(**fields: Any) -> Send:
    return post("/v1/chat/completions", max_tokens=1, **fields)


def post_url(url: bytes, kind: bytes = b"image_url") -> Send:
    part = b'{"type": "%s", "%s": "%s"}' % (kind, kind, url)
    return raw_post(b'{"messages": [{"role": "user", "content": [%s]}]}' % part)


def repeated(start: bytes, item: bytes, count: int, end: bytes) -> Send:
    return raw_post(start + (item + b",") * (count - 1) + item + end)


def call(message: bytes, served: Served) -> str:
    with grpc.insecure_channel(served.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        tokenize = channel.stream_stream("/tandem.v1.Gateway/Tokenize")
        try:
            list(tokenize(iter([message]), timeout=TIME_CAP_S))
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def over_grpc(copies: int = 1, **fields: Any) -> Send:
    """Protobuf merges the copies of a message, so their lists are joined."""
    return partial(call, ChatRequest(completion=fields).SerializeToString() * copies)


def with_media(**media: Any) -> list[Any]:
    return [{"role": "user", "parts": [{"media": media}]}]


def data_url(size: int) -> bytes:
    return b"data:;base64," + base64.b64encode(PNG.ljust(size * 3 // 4, b"\0"))


def refusals() -> Iterator[tuple[str, Send]]:
    message, parts = b'{"role":"user","content":""}', b'{"messages":[{"role":"user","content":['
    yield "2 million messages", repeated(b'{"messages":[', message, 2 * MB, b"]}")
    yield "500,000 parts", repeated(parts, b'{"type":"text","text":""}', MB // 2, b"]}]}")
    yield "10,000 wrong messages", post(messages=[{"contents": 1}] * 10_000)
    yield "190,000 wrong stop strings", post(stop=[0] * 190_000)
    yield "50 million numbers", repeated(b'{"stop_token_ids":[', b"1", 50 * MB, b"]}")
    yield "100 MB of brackets", raw_post(b"[" * 100 * MB)
    yield "100 MB of quotes", raw_post(b'"' * 100 * MB)
    yield "100 MB of white space", raw_post(b" " * 100 * MB)
    yield "100 MB of text", post(messages=[user("a " * 50 * MB)])
    yield "100 MB of emoji", post(messages=[user("😀" * 8 * MB)])
    yield "15 MB of template kwargs", post(chat_template_kwargs={"persona": "a" * 15 * MB})
    yield "20 million frames", post_url(b"data:;base64," + b"QQ," * 20 * MB + b"QQ", b"video_url")
    yield "A URL of 100 MB", post_url(b"http://" + b"a" * 100 * MB)
    yield "A body of 280 MB", raw_post(bytes(280 * MB))
    yield "100 MB of headers", partial(exchange, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 16 * MB)
    yield "gRPC: 30 million messages", over_grpc(30_000, messages=[{}] * 1000)
    yield "gRPC: 30 million stop strings", over_grpc(30_000, stop=[""] * 1000)
    yield "gRPC: 60 million token ids", over_grpc(600, sampling={"stop_token_ids": [1] * 100_000})
    yield "gRPC: 60 MB of text", over_grpc(messages=[{"parts": [{"text": "a" * 60 * MB}]}])
    yield "gRPC: 15 MB of template kwargs", over_grpc(chat_template_kwargs="[]," * 5 * MB)


def crowds() -> Iterator[tuple[str, Send, int]]:
    yield "6 bodies of 200 MB", post_url(data_url(200 * MB)), 6
    yield "100 bodies of 20 MB", post_url(data_url(20 * MB)), 100
    file = PNG.ljust(60 * MB, b"\0")
    yield "40 gRPC messages of 60 MB", over_grpc(messages=with_media(data=file)), 40


def growing() -> Iterator[tuple[str, int, Callable[[int], Send]]]:
    """Yields a name, a large usual size, and a function that makes a request of any size."""
    photo = {"type": "image_url", "image_url": {"url": data_url(0).decode(), "detail": "low"}}

    def schema(size: int) -> dict[str, Any]:
        properties = {f"name{index}": {"type": "integer"} for index in range(size)}
        return {"type": "json_schema", "json_schema": {"schema": {"properties": properties}}}

    yield "Messages", 1000, lambda size: post(messages=[user("<a>")] * size)
    yield "Parts", 2000, lambda size: post(messages=[user(*["<a>"] * size)])
    yield "Characters", 6000, lambda size: post(messages=[user("<é> " * (size // 4))])
    yield "Characters in one word", 6000, lambda size: post(messages=[user("a" * size)])
    yield "Images", 25, lambda size: post(messages=[user(*[photo] * size)])
    yield "Frames", 200, lambda size: post(messages=[user(sampled([PNG] * size, num_frames=8))])
    yield "Bytes of a file", 20 * MB, lambda size: post_url(data_url(size))
    yield "Stop strings", 6, lambda size: chat(stop=[f"{n:01000}" for n in range(size)])
    yield "stop_token_ids", 3000, lambda size: chat(stop_token_ids=[1] * size)
    yield "Choices", 12, lambda size: chat(n=size)
    yield "Properties in a schema", 200, lambda size: chat(response_format=schema(size))
    turn = {"role": "user", "parts": [{"text": "<a>"}]}
    yield "gRPC: messages", 1000, lambda size: over_grpc(messages=[turn] * size)


def measure(served: Served, send: Send, copies: int = 1) -> Cost:
    [gateway] = served.replicas("gateway")
    memory = peak = gateway.memory_info().rss
    stall_s, cpu_s = 0.0, sum(gateway.cpu_times()[:2])

    def timed() -> tuple[str, float]:
        return send(served), time.perf_counter() - began_at

    with ThreadPoolExecutor(copies) as threads:
        began_at = time.perf_counter()
        sent = [threads.submit(timed) for _ in range(copies)]
        while not all(each.done() for each in sent):
            asked_at = time.perf_counter()
            exchange(b"GET /health HTTP/1.1\r\n\r\n", served)
            stall_s = max(stall_s, time.perf_counter() - asked_at)
            peak = max(peak, gateway.memory_info().rss)
            time.sleep(0.01)
    outcomes, seconds = zip(*(each.result() for each in sent), strict=True)
    counts = ", ".join(f"{count} x {name}" for name, count in Counter(outcomes).items())
    cpu_s = sum(gateway.cpu_times()[:2]) - cpu_s
    return Cost(counts.removeprefix("1 x "), max(seconds), cpu_s, (peak - memory) / MB, stall_s)


def report(name: str, cost: Cost, meets_goal: bool) -> bool:
    meets_goal &= cost.stall_s < LONGEST_STALL_S
    figures = f"{cost.seconds:6.2f} s {cost.cpu_s:6.2f} s CPU {cost.megabytes:6.0f} MB"
    verdict = "" if meets_goal else "MISSED"
    print(f"{name:36} {figures}  stall {cost.stall_s:.2f} s  {cost.outcomes} {verdict}", flush=True)
    return meets_goal


def check_refusals(served: Served) -> Iterator[bool]:
    for name, send in refusals():
        cost = measure(served, send)
        is_refused = cost.outcomes in ("400", "413", "431", "INVALID_ARGUMENT")
        yield report(name, cost, is_refused and cost.seconds < LONGEST_REFUSAL_S)


def check_memory(served: Served) -> Iterator[bool]:
    for name, send, copies in crowds():
        cost = measure(served, send, copies)
        yield report(name, cost, cost.megabytes < 1.5 * INFLIGHT_MB)


def check_growth(served: Served) -> Iterator[bool]:
    for name, size, make in growing():
        make(size)(served)  # Warms up the tiers.
        usual, large = (measure(served, make(each)) for each in (size, 10 * size))
        growth = large.seconds / usual.seconds
        is_linear = large.outcomes in ("200", "OK") and growth < LARGEST_GROWTH
        yield report(f"{name}: {10 * size:,}, {growth:.1f}x", large, is_linear)


def main() -> int:
    checks = {"refusals": check_refusals, "memory": check_memory, "growth": check_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=checks)
    parts = [checks[name] for name in parser.parse_args().parts]
    flags = f"--max-inflight-mb={INFLIGHT_MB}", "--log-level=warning"
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(tiny_model.write(Path(folder)), *flags) as served,
    ):
        [gateway] = served.replicas("gateway")
        cap = gateway.memory_info().data + MEMORY_CAP_MB * MB
        gateway.rlimit(resource.RLIMIT_DATA, (cap, cap))
        results = [result for part in parts for result in part(served)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
