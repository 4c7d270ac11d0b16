"""The decoder's parts, driven in this process with no server, threads or gRPC around them."""

import statistics
import time
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

from tandem import flags
from tandem.cli.tiers import decoder
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.v1.decoder_pb2 import PromptSegment, TokenRun
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.sampling.cpu import sample_all
from tandem_decoder.sampling.draws import Draw
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.scheduling.sequence import Sequence
from tandem_decoder.settings import Settings
from tandem_decoder.worker.loading import Loader
from tandem_decoder.worker.ranks import RankPlacement
from tandem_decoder.worker.runner import _plan, run_step

PROMPT_TOKENS, TIMED_STEPS = 128, 128


def decoder_settings(model: Path, *arguments: str) -> Settings:
    """Parses the arguments as `tandem decoder` does."""
    given = decoder.make_context("decoder", [str(model), *arguments]).params
    given["device"] = flags.device_for(given["device"], given["kernels"])
    return Settings(**{field.name: given[field.name] for field in fields(Settings)})


class BareEngine:
    """Uses the default settings of `tandem decoder`."""

    def __init__(self, model: Path) -> None:
        settings = decoder_settings(model)
        place = RankPlacement.of(settings)
        loader = Loader(settings, place.ranks, place.local)
        self._model, blocks = loader.load(place.ranks)
        self._scheduler = Scheduler(
            BlockPool(blocks),
            loader.token_budget,
            loader.limits.sequences,
            state_slots=self._model.state_slots,
        )

    def generate(self, prompt: list[int], tokens: int) -> tuple[list[int], float]:
        """The greedy answer, and the mean time from one of its tokens to the next."""
        sequence, scheduler, times = _sequence(prompt), self._scheduler, []
        draws = [Draw(Sampling(temperature=0, repetition_penalty=1), 0, sequence)]
        scheduler.add(sequence)
        while len(times) < tokens:
            [chunk] = scheduler.schedule().chunks
            logits = run_step(self._model, [chunk], lambda _: {})
            scheduler.advance(chunk)
            scheduler.cache_blocks(chunk)
            if logits is not None:
                sequence.token_ids.append(sample_all(logits, draws).wait()[0].token_id)
                times.append(time.perf_counter())
        scheduler.remove(sequence)
        return sequence.token_ids[len(prompt) :], statistics.mean(b - a for a, b in pairwise(times))


def scheduling_s(sequences: int) -> float:
    """The mean time to schedule, plan and commit a decode step. Only some steps fill a block."""
    blocks = sequences * ((PROMPT_TOKENS + TIMED_STEPS) // BLOCK_TOKENS + 1)
    scheduler = Scheduler(BlockPool(blocks), sequences * PROMPT_TOKENS, sequences)
    for number in range(sequences):
        scheduler.add(_sequence([number] * PROMPT_TOKENS))

    def step() -> None:
        chunks = scheduler.schedule().chunks
        assert len(chunks) == sequences
        _plan(chunks, lambda _: {})
        for chunk in chunks:
            scheduler.advance(chunk)
            scheduler.cache_blocks(chunk)
            chunk.sequence.token_ids.append(0)

    step()  # Prefills all the prompts.
    started = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step()
    return (time.perf_counter() - started) / TIMED_STEPS


def _sequence(token_ids: list[int]) -> Sequence:
    return Sequence(Prompt.of([PromptSegment(tokens=TokenRun(token_ids=token_ids))]), b"", (), ())
