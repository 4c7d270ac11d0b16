"""The decoder on one GPU, against its memory's speed, torch's attention and transformers.

The weights are random, in Qwen2.5-VL-7B's shape. It fails if decoding at batch 1 misses its target.
"""

import argparse
import gc
import statistics
import sys
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import triton
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.gpu_models import QWEN_7B, TINY, RandomWeights, extents_of, plan_of
from tandem_compute.gpu.card import INTERPRETED
from tandem_compute.gpu.graphs import CudaCapture
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import Batch, LayerCache
from tandem_compute.ranks import Ranks
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder import device_sampler
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.prompt import Prompt
from tandem_decoder.runner import execute
from tandem_decoder.sampler import Draw
from tandem_decoder.sequence import Sequence

TARGETS = {"16 bits": 0.7, "AWQ": 0.5}  # Shares of the speed that memory allows, at batch 1.
# For the embeddings, the head, the cache and what transformers' prefill takes.
BYTES_BESIDE_LAYERS = 7e9


@dataclass(frozen=True)
class Workload:
    arch: Architecture = QWEN_7B
    group_size: int = 128
    batches: tuple[int, ...] = (1, 8, 32)
    prompt: int = 512
    answer: int = 64
    prefill: int = 2048
    # Sequences, new tokens of each, and all tokens of each.
    attention: tuple[tuple[int, int, int], ...] = ((1, 1, 8192), (32, 1, 2048), (1, 2048, 2048))
    copied_bytes: int = 1 << 30
    repeats: int = 10


DRY_RUN = Workload(TINY, 32, (1, 2), 2, 2, 3, ((2, 1, 3), (1, 3, 3)), 1 << 20, 1)


class Bench:
    def __init__(self, work, device, dtype, deterministic):
        self.work, self.device, self.dtype = work, device, dtype
        self.ops = TritonOps(device, dtype, deterministic=deterministic)

    def seconds(self, run, repeats=None):
        """The median, after a first run that compiles and captures."""
        times = []
        for _ in range(1 + (repeats or self.work.repeats)):
            self._wait()
            began = time.perf_counter()
            run()
            self._wait()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def device_seconds(self, run):
        """From a graph of many runs, so that the host's launches are no part of it."""

        def many():
            for _ in range(self.work.repeats):
                run()

        replay = CudaCapture(self.device)(many) if self.device.type == "cuda" else many
        return self.seconds(replay) / self.work.repeats

    def bandwidth(self):
        """Bytes a second: the better of copying and of reading alone."""
        source, target = torch.ones(2, self.work.copied_bytes // 4, device=self.device)
        copying = 2 * source.nbytes / self.device_seconds(lambda: target.copy_(source))
        return max(copying, source.nbytes / self.device_seconds(source.sum))

    def attention(self, sequences, new, length):
        """Our seconds and torch's. Ours also rotates and stores, and reads a paged cache."""
        arch, on = self.work.arch, {"device": self.device}
        heads = arch.heads, arch.kv_heads, arch.kv_heads
        extents = extents_of([range(length - new, length)] * sequences, length)
        blocks = extents[-1].blocks[-1] + 1
        cache = LayerCache.allocate(blocks, arch.kv_heads, arch.head_dim, self.dtype, **on)
        cache.keys.normal_()
        cache.values.normal_()
        angles = torch.rand(sequences * new, len(arch.rope.axes))
        batch = self.ops.place(Batch.of(extents, angles.cos(), angles.sin()))
        qkv = torch.randn(len(angles), sum(heads) * arch.head_dim, **on)
        parts = qkv.split([count * arch.head_dim for count in heads], 1)
        ours = self.device_seconds(lambda: self.ops.attention(*parts, cache, batch))

        # Not all of torch's fast kernels take grouped heads, so each gets what suits it best.
        group = arch.heads // arch.kv_heads
        count, queries = (arch.kv_heads, group) if new == 1 else (arch.heads, new)
        dense = [
            torch.randn(sequences, count, tokens, arch.head_dim, dtype=self.dtype, **on)
            for tokens in (queries, length, length)
        ]
        return ours, self.device_seconds(
            lambda: scaled_dot_product_attention(*dense, is_causal=new > 1)
        )

    def ours(self, group_size):
        """For each batch, a step's seconds and the bytes it must read. And a prefill's seconds."""
        work, arch = self.work, self.work.arch
        weights = RandomWeights(self.dtype, self.device, group_size)
        model = Transformer(arch, weights, self.ops, Ranks())
        capacity = work.prompt + work.answer + 1
        prompts = extents_of([range(work.prompt)] * max(work.batches), capacity)
        long_prompt = extents_of([range(work.prefill)], work.prefill)
        model.allocate_cache(max(prompts[-1].blocks + long_prompt[0].blocks) + 1, self.dtype)
        prefill = self.seconds(lambda: execute(model, plan_of(long_prompt), []))
        for prompt in prompts:
            execute(model, plan_of([prompt]), [])
        token_bytes = arch.layers * LayerCache.token_bytes(arch.kv_heads, arch.head_dim, self.dtype)
        cached_bytes = token_bytes * (work.prompt + work.answer // 2)
        steps = {
            batch: (self._step(model, prompts[:batch]), weights.matrix_bytes + batch * cached_bytes)
            for batch in work.batches
        }
        return steps, prefill

    def _step(self, model, prompts):
        """All of a step that a server waits for: building the batch, the model, and sampling."""
        sequence = Sequence(Prompt.of([PromptSegment(tokens=TokenRun(token_ids=[0]))]), b"", (), ())
        draws = [Draw(Sampling(temperature=0), 0, sequence)] * len(prompts)
        indices = iter(range(self.work.prompt, sys.maxsize))

        def run():
            index = next(indices)
            plan = plan_of([replace(each, start=index, end=index + 1) for each in prompts])
            for outcome in device_sampler.sample_all(execute(model, plan, []), draws):
                if isinstance(outcome, Exception):
                    raise outcome

        return self.seconds(run, self.work.answer)

    def transformers(self):
        """For each batch, the seconds of a step of `generate`, without its prefill."""
        work, arch = self.work, self.work.arch
        config = Qwen2Config(
            num_hidden_layers=arch.layers,
            hidden_size=arch.width,
            intermediate_size=arch.mlp_width,
            num_attention_heads=arch.heads,
            num_key_value_heads=arch.kv_heads,
            vocab_size=arch.vocabulary,
        )
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
        step_times, starts = {}, []

        def note_start(*_):
            self._wait()
            starts.append(time.perf_counter())

        model.register_forward_pre_hook(note_start)
        for batch in work.batches:
            starts.clear()
            prompts = torch.ones(batch, work.prompt, dtype=torch.long, device=self.device)
            model.generate(prompts, attention_mask=prompts, max_new_tokens=work.answer + 1)
            step_times[batch] = statistics.median(b - a for a, b in pairwise(starts[1:]))
        return step_times

    def free(self):
        gc.collect()
        torch.cuda.empty_cache()

    def _wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def report(bench):
    """Whether the targets were met."""
    work, met = bench.work, True
    bandwidth = bench.bandwidth()
    print(f"Memory: {bandwidth / 1e9:,.0f} GB/s, measured\n")
    print("| Attention | Sequences | Context | Ours, µs | torch, µs |\n|---|---|---|---|---|")
    for sequences, new, length in work.attention:
        ours, theirs = bench.attention(sequences, new, length)
        kind = "decode" if new == 1 else "prefill"
        print(f"| {kind} | {sequences} | {length} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} |")

    bench.free()
    theirs, notes = bench.transformers(), []
    print(f"\nDecoding {work.answer} tokens after {work.prompt}. transformers runs in 16 bits.\n")
    print("| Weights | Batch | Tokens/s | Of what memory allows | transformers, tokens/s |")
    print("|---|---|---|---|---|")
    for (name, target), group_size in zip(TARGETS.items(), (1, work.group_size), strict=True):
        bench.free()
        steps, prefill = bench.ours(group_size)
        shares = {batch: read / bandwidth / seconds for batch, (seconds, read) in steps.items()}
        for batch, (seconds, _) in steps.items():
            speeds = f"{batch / seconds:,.1f} | {shares[batch]:.0%} | {batch / theirs[batch]:,.1f}"
            print(f"| {name} | {batch} | {speeds} |", flush=True)
        met &= shares[1] >= target
        notes.append(
            f"{name}: {'meets' if shares[1] >= target else 'MISSES'} {target:.0%} at batch 1, and "
            f"prefills {work.prefill} tokens at {work.prefill / prefill:,.0f} a second."
        )
    print("", *notes, sep="\n")
    return met


def fitted(work, device):
    """With as many of the layers as the card holds in 16 bits."""
    arch = work.arch
    attended = 2 * (arch.heads + arch.kv_heads) * arch.head_dim
    layer_bytes = 2 * arch.width * (3 * arch.mlp_width + attended)
    layers = int((torch.cuda.mem_get_info(device)[0] - BYTES_BESIDE_LAYERS) // layer_bytes)
    if layers < 1:
        sys.exit(f"This benchmark needs {(BYTES_BESIDE_LAYERS + layer_bytes) / 1e9:.1f} GB free.")
    if layers < arch.layers:
        print(f"This card has room for {layers} of the {arch.layers} layers, so only those run.")
    return replace(work, arch=replace(arch, layers=min(layers, arch.layers)))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deterministic", action="store_true", help="as the decoder's flag")
    parser.add_argument("--dry-run", action="store_true", help="a tiny shape, interpreted on a CPU")
    flags = parser.parse_args()
    if flags.dry_run != INTERPRETED:
        sys.exit("--dry-run needs TRITON_INTERPRET=1, and a real run needs it unset.")
    if flags.dry_run:
        print("A dry run: its figures mean nothing.")
        report(Bench(DRY_RUN, torch.device("cpu"), torch.float16, flags.deterministic))
        return
    if not torch.cuda.is_available():
        sys.exit(f"This benchmark needs a GPU, and torch {torch.__version__} sees none.")
    device = torch.device("cuda", 0)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {dtype}, {versions}")
    if not report(Bench(fitted(Workload(), device), device, dtype, flags.deterministic)):
        sys.exit(1)


if __name__ == "__main__":
    main()
