"""Loads a checkpoint and allocates the KV cache. It checks what it can before reading weights."""

import logging
from dataclasses import replace

import torch

from tandem_compute import capacity, cpu
from tandem_compute.devices import Hardware
from tandem_compute.loading.dry_run import dry_run_load
from tandem_compute.loading.weights import Weights
from tandem_compute.native.ops import HEAD_DIM_MULTIPLE, NativeOps
from tandem_compute.ops import Ops
from tandem_compute.ranks import Ranks
from tandem_compute.reference import ReferenceOps
from tandem_core.contract import BLOCK_TOKENS, GB
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.model.families import architecture_of
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.scheduling.cache_manager import max_running_with
from tandem_decoder.settings import Settings
from tandem_decoder.worker import warm_up
from tandem_decoder.worker.limits import Limits
from tandem_decoder.worker.memory_plan import MemoryNeeds

# Kept free for the CUDA context, CUDA graphs, and steps with other shapes than the profiled one.
GPU_MARGIN_BYTES = 1 * GB
# A high estimate of a step's working memory, for error messages given before it is measured.
_UNMEASURED_STEP_BYTES = 2 * GB
# Free memory differs a little from one start to the next.
_DRIFT_BYTES = GB // 10
_CPU_MEMORY_UTILIZATION = 0.85
_CPU_TOKEN_BUDGET = 256
_GPU_TOKEN_BUDGET = 2048
# On a CPU, a chunk of 64 tokens is as efficient as one of 256, and it delays decodes less.
_CPU_MIXED_PREFILL_BUDGET = 64

log = logging.getLogger(__name__)


class Loader:
    def __init__(self, settings: Settings, ranks: Ranks, local: Ranks) -> None:
        """`ranks` counts all ranks, and `local` counts only those on this machine."""
        hardware = Hardware.choose(
            settings.device, settings.dtype, settings.quantization, gpu_count=local.size
        )
        if hardware.is_gpu and len(hardware.devices) != local.size:
            raise StartupError(
                f"--device names {len(hardware.devices)} GPU(s), for {local.size} rank(s) on this "
                "machine. Name one for each, or change --tensor-parallel-size."
            )
        self.device = hardware.devices[local.rank if hardware.is_gpu else 0]
        checkpoint = Checkpoint.from_settings(vars(settings))
        self.weights = Weights(checkpoint, hardware.dtype, quantization=hardware.quantization)
        self.arch = architecture_of(self.weights)
        self.token_budget = settings.max_num_batched_tokens or _GPU_TOKEN_BUDGET
        self.mixed_prefill_budget: int | None = None
        if not hardware.is_gpu and not settings.max_num_batched_tokens:
            self.token_budget = _CPU_TOKEN_BUDGET
            self.mixed_prefill_budget = _CPU_MIXED_PREFILL_BUDGET
        gpu_bytes = 0
        if hardware.is_gpu:
            gpu_bytes = ranks.size * torch.cuda.mem_get_info(self.device)[1]
        self.limits = Limits.of(settings, capacity.machine_bytes(), gpu_bytes)
        self._settings, self._local = settings, local
        self._hardware = replace(hardware, devices=(self.device,))
        self._ops = self._choose_ops()
        self.needs = memory_needs_of(
            self.arch,
            self.weights,
            ranks,
            settings.max_model_len,
            settings.kv_cache_dtype,
            in_float32=isinstance(self._ops, ReferenceOps),
        )
        self._cache_dtype = torch.int8 if self.needs.is_cache_int8 else self.weights.dtype
        self._blocks(loaded_bytes=0)  # Raises now if the model cannot fit.

    def load(self, ranks: Ranks) -> tuple[Transformer, int]:
        """Returns the model, and the number of blocks in its KV cache."""
        try:
            return self._load(ranks)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The decoder ran out of memory on {self.device} while starting. Lower "
                "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization, or raise "
                "--tensor-parallel-size."
            ) from error

    def _load(self, ranks: Ranks) -> tuple[Transformer, int]:
        model = Transformer(self.arch, self.weights, self._ops, ranks)
        sequences = ranks.minimum(min(self.limits.sequences, self.token_budget))
        self.limits = replace(self.limits, sequences=sequences)
        if self._hardware.is_gpu:
            torch.cuda.empty_cache()
            # torch's allocator keeps this step's memory, so the KV cache can take what is left.
            warm_up.largest_step(model, self._cache_dtype, self.token_budget, sequences)
        blocks = ranks.minimum(self._blocks(loaded_bytes=self.needs.weight_bytes))
        self.needs = self.needs.fitted_to(blocks)
        if self.needs.state_slots:
            self.needs = replace(self.needs, state_slots=ranks.minimum(self.needs.state_slots))
            sequences = min(sequences, that_fit := max_running_with(self.needs.state_slots))
            if (self._settings.max_num_seqs or 0) > that_fit:
                log.warning(
                    "--max-num-seqs is %d, but the state cache lets only %d requests run. Raise "
                    "--state-cache-gb",
                    self._settings.max_num_seqs,
                    that_fit,
                )
            self.limits = replace(self.limits, sequences=sequences)
        model.allocate_cache(blocks, self._cache_dtype, self.needs.state_slots)
        if self._hardware.is_gpu:
            from tandem_compute.gpu.device import warn_of_compilations

            graphs = "" if self._settings.disable_cuda_graphs else " and capturing CUDA graphs"
            log.info("Compiling kernels%s", graphs)
            warm_up.compile_kernels(model, self.token_budget, min(sequences, blocks))
            warn_of_compilations()
        cpu.keep_freed_memory()
        each = f" in each of {ranks.size} ranks" if ranks.size > 1 else ""
        log.info("Memory%s: %s", each, self.needs.describe(blocks))
        if not self._hardware.is_gpu:
            self._warn_if_cache_may_not_fit(blocks)
        log.info("Limits: %s", self.limits.describe())
        return model, blocks

    def _warn_if_cache_may_not_fit(self, blocks: int) -> None:
        cache_bytes = blocks * BLOCK_TOKENS * self.needs.token_bytes + self.needs.state_bytes
        memory = capacity.machine_bytes()
        if (self.needs.weight_bytes + cache_bytes) * self._local.size > memory:
            log.warning(
                "The weights and the KV cache are over the %.2f GB of memory here, so the system "
                "may kill the decoder as the cache fills. Lower --kv-cache-gb",
                memory / GB,
            )

    def _blocks(self, loaded_bytes: int) -> int:
        """Sizes the state cache, and returns the size of the KV cache."""
        settings, fraction = self._settings, self._settings.kv_cache_fraction
        if fraction and settings.kv_cache_gb:
            raise StartupError("--kv-cache-gb and --kv-cache-fraction set one size. Give one.")
        if not self._hardware.is_gpu:
            available = int(_CPU_MEMORY_UTILIZATION * capacity.machine_bytes()) // self._local.size
            self._size_state_cache(available)
            return self.needs.blocks_on_cpu(available, settings.kv_cache_gb, fraction)
        left = capacity.gpu_bytes_left(self.device, settings.gpu_memory_utilization)
        uncertain = _DRIFT_BYTES if loaded_bytes else _UNMEASURED_STEP_BYTES
        available = left + loaded_bytes - GPU_MARGIN_BYTES
        self._size_state_cache(available)
        return self.needs.blocks_on_gpu(available, settings.kv_cache_gb, uncertain, fraction)

    def _size_state_cache(self, available: int) -> None:
        sizes = self._settings.state_cache_gb, self._settings.kv_cache_gb
        self.needs = self.needs.with_state_cache(
            available, self.limits.sequences, *sizes, is_gpu=self._hardware.is_gpu
        )

    def _choose_ops(self) -> Ops:
        settings, threads = self._settings, self._settings.threads
        if self._local.size > 1:
            threads = threads or max(1, cpu.default_threads() // self._local.size)
        ops = self._hardware.ops(
            settings.kernels,
            threads,
            deterministic=settings.deterministic,
            flash_prefill=settings.flash_prefill,
            max_triton_rows=settings.max_triton_rows,
            uses_graphs=not settings.disable_cuda_graphs,
        )
        if isinstance(ops, NativeOps):
            sizes = [self.arch.head_dim]
            if delta := self.arch.delta:
                sizes += [delta.shape.key_dim, delta.shape.value_dim]
            if unfit := [size for size in sizes if size % HEAD_DIM_MULTIPLE]:
                raise StartupError(
                    f"The C kernels need a head size that is a multiple of {HEAD_DIM_MULTIPLE}, "
                    f"and this model's is {unfit[0]}. Use --kernels torch."
                )
            torch.set_num_threads(1)  # torch's remaining work is too small for more threads.
        if self.weights.quantization and ops.name == "portable":
            log.warning("With the portable kernels, int8 makes the decoder smaller but no faster")
        if self.weights.quantization and self.weights.formats:
            log.info("Quantised layers stay as they are. --quantization int8 rounds the others")
        return ops


def memory_needs_of(
    arch: Architecture,
    weights: Weights,
    ranks: Ranks,
    max_model_len: int | None,
    cache_dtype: str,
    *,
    in_float32: bool = False,
) -> MemoryNeeds:
    """Also checks the sharding and every tensor's name and shape. It reads no weights.

    `in_float32` is for ops that convert all weights to float32.
    """
    if max_model_len and max_model_len > arch.longest_context:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's context of "
            f"{arch.longest_context}."
        )
    models: list[Transformer] = []
    dry_run = dry_run_load(
        "decoder", weights, lambda empty, ops: models.append(Transformer(arch, empty, ops, ranks))
    )
    dtype = torch.int8 if cache_dtype == "int8" else weights.dtype
    token_bytes, slot_bytes = models[0].cache_bytes(dtype)
    size = dry_run.values * torch.float32.itemsize if in_float32 else dry_run.bytes
    context = max_model_len or arch.context
    return MemoryNeeds(
        size, token_bytes, context, dtype == torch.int8, not max_model_len, slot_bytes
    )
