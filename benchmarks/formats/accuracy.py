"""Serves SmolVLM2 as each format's own tool quantises it, and compares it with transformers.

The tools pin their own torch and transformers, so they run in another environment:

    python -m venv tools && tools/bin/pip install llmcompressor gptqmodel

Tandem and transformers read the same files, both in float32. The command fails if a logprob differs
by more than the bound of `tandem verify`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.common.machine import machine
from benchmarks.common.served import serving
from tandem import Client
from tandem.verify import media, samples
from tandem.verify.bounds import bound_for
from tandem.verify.models import has_4_bit_layers
from tandem.verify.processors import Processor, Turn
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint

# llm-compressor's names for its schemes, and GPTQModel's for its formats.
FORMATS = "W4A16", "W4A16_ASYM", "W4A16+tower", "FP8_DYNAMIC", "FP8_BLOCK", "gptq", "gptq_v2"
GROUP = 64  # The model's width of 576 is no multiple of the usual 128.
QUESTION = "Describe this image in detail."
TOKENS, TOP_TOKENS = 32, 5
ROW = "{:12} {:>10} {:>11} {:>12} {:>12}"


def run_tools(python: Path, step: str, out: Path, names: list[str]) -> None:
    source, script = Checkpoint.find(DEFAULT_MODEL).folder, Path(__file__).with_name("tools.py")
    command = [python.absolute(), "-P", script, step, source, out.absolute(), str(GROUP), *names]
    with tempfile.TemporaryDirectory() as logs:  # The tools write logs to their working folder.
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=logs, text=True, **output)
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\nThe tools' step '{step}' failed.")


def ask(folder: Path, picture: Path) -> None:
    """Saves the served answer beside the checkpoint, with the inputs that transformers needs."""
    flags = "--device=cpu", "--dtype=float32", "--max-model-len=1024", "--log-level=warning"
    with serving(folder, *flags) as server, Client(server.address) as client:
        answer = client.ask(
            QUESTION,
            picture,
            detail="low",
            max_tokens=TOKENS,
            ignore_eos=True,
            temperature=0,
            top_logprobs=TOP_TOKENS,
        )
    steps = answer.choices[0].logprobs
    turn = Turn("user", [media.read_image(picture), QUESTION])
    case = {
        "inputs": Processor(Checkpoint(folder))([turn], do_image_splitting=False),
        "tokens": torch.tensor([step.token_id for step in steps]),
        "top_ids": torch.tensor([[top.token_id for top in step.top] for step in steps]),
        "served": torch.tensor([[top.logprob for top in step.top] for step in steps]),
    }
    torch.save(case, folder / "case.pt")


def compare(folder: Path) -> bool:
    """Prints the format's row, and returns whether it matches, but not the unquantised model."""
    case = torch.load(folder / "case.pt")

    def gap(name: str) -> float:
        return float((case[name].gather(1, case["top_ids"]) - case["served"]).abs().max())

    is_4_bits = has_4_bit_layers(Checkpoint(folder))
    bound = bound_for(is_float32=True, rounds_inputs=is_4_bits, has_experts=False).logprob
    same = int((case["logprobs"].argmax(1) == case["tokens"]).sum())
    others = [f"{gap(name):.2g}" if name in case else "" for name in ("original", "8_bit_inputs")]
    print(ROW.format(folder.name, f"{same}/{TOKENS}", f"{gap('logprobs'):.2g}", *others))
    return gap("logprobs") <= bound < gap("original")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", type=Path, help="The interpreter of the tools' environment.")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--keep", type=Path, help="Keep the checkpoints here, and reuse them.")
    given = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        out, picture = given.keep or Path(scratch), samples.draw_images(Path(scratch))[0]
        if missing := [name for name in given.formats if not (out / name).exists()]:
            run_tools(given.python, "write", out, missing)
        for name in given.formats:
            ask(out / name, picture)
        run_tools(given.python, "score", out, given.formats)
        print("The largest gaps in logprob, between Tandem and transformers:")
        print(ROW.format("format", "same token", "same files", "unquantised", "8-bit inputs"))
        if failed := [name for name in given.formats if not compare(out / name)]:
            sys.exit(f"These do not match: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
