"""Measures the accuracy of 16 bits and int8: how often the next token matches float32's.

Each token is predicted from float32's earlier tokens (teacher forcing). `--dtype float32` is the
reference, because the tests check that its tokens equal transformers'.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random

import grpc

from benchmarks.common.served import serving
from tandem.bench.workload import synthetic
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


def question(text: str, picture: bytes | None = None, *, low_detail: bool = False) -> pb.Completion:
    parts = [pb.Part(media=pb.Media(data=picture))] if picture else []
    completion = pb.Completion(messages=[{"role": "user", "parts": [*parts, {"text": text}]}])
    completion.sampling.temperature, completion.sampling.max_tokens = 0, 128
    completion.return_token_ids = True
    if low_detail:
        completion.image_options.detail = DETAIL_LOW
    return completion


def generate(server: GatewayStub, completion: pb.Completion, prefix: Sequence[int]) -> list[int]:
    request = pb.ChatRequest(completion=completion)
    if prefix:
        resume = request.completion.resume
        resume.fingerprint = server.DescribeModel(pb.DescribeModelRequest()).fingerprint
        resume.answers.add(token_ids=prefix)
    return [token for each in server.Chat(iter([request])) for token in each.delta.token_ids]


def agreement(server: GatewayStub, completion: pb.Completion, expected: list[int]) -> int:
    """Counts matching tokens. After a mismatch, the server resumes from the expected token."""
    position = agreed = 0
    while position < len(expected):
        for token in generate(server, completion, expected[:position]):
            position += 1
            if token != expected[position - 1]:
                break
            agreed += 1
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="By default, three are drawn.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiled", type=int, default=3, help="How many also run at full detail.")
    arguments = parser.parse_args()
    pictures = [path.read_bytes() for path in arguments.pictures]
    pictures = pictures or [synthetic.picture(Random(seed), (1024, 768)) for seed in range(3)]
    describe = "Describe this image in detail."
    work = {
        "texts": [question(text) for text in TEXTS],
        "pictures as one tile": [question(describe, each, low_detail=True) for each in pictures],
        "pictures in tiles": [question(describe, each) for each in pictures[: arguments.tiled]],
    }
    with ExitStack() as stack:

        def start(*flags: str) -> GatewayStub:
            served = stack.enter_context(serving(arguments.model, "--log-level=error", *flags))
            return GatewayStub(stack.enter_context(grpc.insecure_channel(served.address)))

        exact = start("--dtype=float32")
        servers = {name: start(*flags) for name, flags in PRECISIONS.items()}
        for kind, questions in work.items():
            answered = [(completion, generate(exact, completion, [])) for completion in questions]
            total = sum(len(expected) for _, expected in answered)
            if not total:
                continue
            for name, server in servers.items():
                agreed = sum(agreement(server, *each) for each in answered)
                print(f"{len(questions)} {kind}, {name}: {agreed} of {total}, {agreed / total:.1%}")


if __name__ == "__main__":
    main()
