"""The GPU sampler. It chooses the same tokens as cpu.py, and does not wait for the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem_compute.devices import record_event, to_device_async
from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two
from tandem_core.v1.decoder_pb2 import GeneratedToken
from tandem_decoder.sampling import kernels
from tandem_decoder.sampling.draws import Draw, NotFinite, Outcome, Sampled
from tandem_decoder.sampling.uniforms import uniforms

_NO_MASK = -1
_MAX_TEMPERATURE = 1e30  # A masked token's -inf divided by an infinite float32 would be NaN.
_ADJUSTED_TILE, _MAX_CHOSEN_TILE = 2048, 8192


class GpuSampler:
    """A request has a slot, which keeps its settings and its token counts from step to step.

    A slot is only a cache. A request that skips a step gets a new one, filled from its tokens.
    """

    def __init__(self, device: torch.device, vocabulary: int, max_sequences: int) -> None:
        self._gpu, self._vocabulary = Gpu.of(device), vocabulary
        self._counts = self._gpu.empty(max_sequences, vocabulary, dtype=torch.int32)
        self._no_masks = self._gpu.empty(1, dtype=torch.uint8)
        self._settings = np.zeros((max_sequences, kernels.COLUMNS.value))
        self._seeds, self._choices = np.zeros((2, max_sequences), np.uint64)
        self._has_penalties, self._has_biases, self._has_logprobs = np.zeros(
            (3, max_sequences), bool
        )
        # The slots of the last step, by the draw and the position that they are ready for.
        self._slots: dict[tuple[Draw, int], int] = {}

    @torch.inference_mode()
    def __call__(self, logits: Tensor, draws: Sequence[Draw]) -> Sampled:
        positions = [draw.sequence.num_output_tokens for draw in draws]
        slots = self._take_slots(draws, positions)
        table = self._settings[slots]
        if table[:, kernels.TEMPERATURE.value].any():
            key = self._seeds[slots], self._choices[slots], np.array(positions, np.uint64)
            table[:, kernels.UNIFORM.value] = uniforms(*key)
        masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
        table[list(masks), kernels.MASK.value] = range(len(masks))
        settings = self._upload(table)

        scores = logits = logits.contiguous()
        biased = np.flatnonzero(self._has_biases[slots]).tolist()
        if masks or biased or self._has_penalties[slots].any():
            scores = self._adjusted(logits, settings, list(masks.values()))
            self._add_biases(scores, {row: draws[row] for row in biased})
        token_ids = self._choose(logits, scores, settings)

        scored = np.flatnonzero(self._has_logprobs[slots]).tolist()
        top_counts = {row: draws[row].sampling.top_logprobs for row in scored}
        results = [token_ids]
        if scored:
            rows = self._upload(np.array(scored))
            results += _logprobs(logits[rows], token_ids[rows], max(top_counts.values()))
        return Sampled(_Download(results, top_counts).outcomes, token_ids)

    def _take_slots(self, draws: Sequence[Draw], positions: list[int]) -> NDArray[np.int64]:
        previous, self._slots = self._slots, {}  # If this step fails, no slot stays valid.
        slots = [previous.get(key, -1) for key in zip(draws, positions, strict=True)]
        if new_rows := [row for row, slot in enumerate(slots) if slot < 0]:
            free = set(range(len(self._settings))).difference(slots)
            for row in new_rows:
                slots[row] = free.pop()
                self._fill(slots[row], draws[row])
        following = zip(draws, positions, slots, strict=True)
        self._slots = {(draw, position + 1): slot for draw, position, slot in following}
        return np.array(slots)

    def _fill(self, slot: int, draw: Draw) -> None:
        sampling, sequence = draw.sampling, draw.sequence
        penalties = draw.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        temperature = 0 if draw.is_greedy else min(sampling.temperature, _MAX_TEMPERATURE)
        top_k = sampling.top_k if sampling.top_k > 0 else self._vocabulary
        filters = top_k, sampling.top_p or 1, sampling.min_p
        self._settings[slot] = slot, _NO_MASK, 0, temperature, *filters, *penalties
        self._seeds[slot], self._choices[slot] = draw.seed, draw.choice
        self._has_biases[slot] = bool(draw.biases())
        self._has_logprobs[slot] = sampling.HasField("top_logprobs")
        self._has_penalties[slot] = penalties != (1, 0, 0)
        if self._has_penalties[slot]:
            counts, token_ids = np.zeros(self._vocabulary, np.int32), np.array(sequence.token_ids)
            counts[token_ids[: len(sequence.prompt)]] = kernels.IN_PROMPT.value
            np.add.at(counts, token_ids[len(sequence.prompt) :], kernels.IN_ANSWER.value)
            self._counts.select(0, slot).copy_(self._upload(counts))

    def _adjusted(self, logits: Tensor, settings: Tensor, masks: list[NDArray[np.bool_]]) -> Tensor:
        scores, bits = torch.empty_like(logits), self._no_masks
        if masks:
            bits = self._upload(np.stack([np.packbits(mask, bitorder="little") for mask in masks]))
        grid = len(logits), ceil_div(self._vocabulary, _ADJUSTED_TILE)
        arguments = logits, settings, self._counts, bits, scores, self._vocabulary, _ADJUSTED_TILE
        self._gpu.launch(kernels.adjust_scores, grid, *arguments)
        return scores

    def _add_biases(self, scores: Tensor, draws: dict[int, Draw]) -> None:
        biases = {
            row * self._vocabulary + token_id: bias
            for row, draw in draws.items()
            for token_id, bias in draw.biases().items()
        }
        if biases:
            values = self._upload(np.array(list(biases.values()), np.float32))
            scores.view(-1).index_add_(0, self._upload(np.array(list(biases))), values)

    def _choose(self, logits: Tensor, scores: Tensor, settings: Tensor) -> Tensor:
        token_ids = self._gpu.empty(len(logits), dtype=torch.int64)
        tile = min(next_power_of_two(self._vocabulary), _MAX_CHOSEN_TILE)
        arguments = logits, scores, settings, self._counts, token_ids, self._vocabulary, tile
        self._gpu.launch(kernels.choose_tokens, (len(logits),), *arguments, num_warps=16)
        return token_ids

    def _upload(self, values: NDArray[np.generic]) -> Tensor:
        return to_device_async(torch.from_numpy(values), self._gpu.device)


class _Download:
    """Copies a step's results to the host. Waiting for them does not wait for any later step."""

    def __init__(self, results: list[Tensor], top_counts: dict[int, int]) -> None:
        self._results = [tensor.to("cpu", non_blocking=True) for tensor in results]
        self._top_counts = top_counts
        self._wait_for_copies = record_event(results[0].device)

    def outcomes(self) -> list[Outcome]:
        self._wait_for_copies()
        token_ids, *scored = (tensor.tolist() for tensor in self._results)
        tokens = [GeneratedToken(token_id=max(token_id, 0)) for token_id in token_ids]
        for (row, count), ids, logprobs in zip(self._top_counts.items(), *scored, strict=True):
            tokens[row].logprob = logprobs[0]
            for token_id, logprob in zip(ids[1 : 1 + count], logprobs[1:], strict=False):
                tokens[row].top_logprobs.add(token_id=token_id, logprob=logprob)
        return [each if n >= 0 else NotFinite() for n, each in zip(token_ids, tokens, strict=True)]


def _logprobs(logits: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Token ids and their log probabilities: the chosen token first, then the top `count`."""
    shifted, one = logits - logits.amax(1, keepdim=True), kernels.ONE.value
    log_total = ((shifted.exp() * one).round().long().sum(1, keepdim=True).double() / one).log()
    token_ids = chosen.clamp(min=0)[:, None]
    if count:
        # topk does not say which of two equal values wins, so a key is a logit's bits and its id.
        bits, vocabulary = logits.view(torch.int32), logits.shape[1]
        in_order = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
        keys = in_order * vocabulary - torch.arange(vocabulary, device=logits.device)
        token_ids = torch.cat([token_ids, keys.topk(min(count, vocabulary)).indices], dim=1)
    return token_ids, shifted.gather(1, token_ids) - log_total
