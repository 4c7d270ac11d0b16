"""What rounding costs: how often a server picks float32's next token, given float32's so far.

`--dtype float32` is the reference, as the tests hold its tokens equal to transformers'.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random

import grpc

from benchmarks.common.served import serving
from tandem.bench.workload import drawing
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.media_pb2 import DETAIL_LOW

PRECISIONS = {"16 bits": [], "int8": ["--quantization=int8"]}
TEXTS = (
    "Write a long story about a lighthouse.",
    "Explain how a bicycle's gears work.",
    "Give me a recipe for soup, step by step.",
    "Why is the sky blue, and a sunset red?",
    "Write a Python function that sorts a list, and explain it.",
    "Plan a weekend in Lisbon.",
)


def question(text: str, picture: bytes | None = None, *, is_low: bool = False) -> pb.Completion:
    parts = [pb.Part(media=pb.Media(data=picture))] if picture else []
    completion = pb.Completion(messages=[{"role": "user", "parts": [*parts, {"text": text}]}])
    completion.sampling.temperature, completion.sampling.max_tokens = 0, 128
    completion.return_token_ids = True
    if is_low:
        completion.image_options.detail = DETAIL_LOW
    return completion


def going_on(server: GatewayStub, asked: pb.Completion, so_far: Sequence[int]) -> list[int]:
    request = pb.ChatRequest(completion=asked)
    if so_far:
        resume = request.completion.resume
        resume.fingerprint = server.DescribeModel(pb.DescribeModelRequest()).fingerprint
        resume.answers.add(token_ids=so_far)
    return [token for each in server.Chat(iter([request])) for token in each.delta.token_ids]


def agreement(server: GatewayStub, asked: pb.Completion, truth: list[int]) -> int:
    """After each token that differs, the server goes on from the right one."""
    place = agreed = 0
    while place < len(truth):
        for token in going_on(server, asked, truth[:place]):
            is_right = token == truth[place]
            place, agreed = place + 1, agreed + is_right
            if not is_right:
                break
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="By default, three are drawn.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiled", type=int, default=3, help="How many also go at full detail.")
    arguments = parser.parse_args()
    pictures = [path.read_bytes() for path in arguments.pictures]
    pictures = pictures or [drawing.picture(Random(seed), (1024, 768)) for seed in range(3)]
    describe = "Describe this image in detail."
    work = {
        "texts": [question(text) for text in TEXTS],
        "pictures as one tile": [question(describe, each, is_low=True) for each in pictures],
        "pictures in tiles": [question(describe, each) for each in pictures[: arguments.tiled]],
    }
    with ExitStack() as stack:

        def start(*flags: str) -> GatewayStub:
            served = stack.enter_context(serving(arguments.model, "--log-level=error", *flags))
            return GatewayStub(stack.enter_context(grpc.insecure_channel(served.address)))

        exact = start("--dtype=float32")
        servers = {name: start(*flags) for name, flags in PRECISIONS.items()}
        for kind, questions in work.items():
            answered = [(asked, going_on(exact, asked, [])) for asked in questions]
            total = sum(len(truth) for _, truth in answered)
            for name, server in servers.items() if total else ():
                agreed = sum(agreement(server, *each) for each in answered)
                print(f"{len(questions)} {kind}, {name}: {agreed} of {total}, {agreed / total:.1%}")


if __name__ == "__main__":
    main()
