"""Loads the decoder and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import torch

from tandem_compute import cpu
from tandem_compute.native.ops import HEAD_DIM_MULTIPLE, NativeOps
from tandem_compute.weights import Weights
from tandem_core import rpc
from tandem_core.admission import Admission
from tandem_core.checkpoint import Checkpoint
from tandem_core.contract import BLOCK_TOKENS, GB
from tandem_core.errors import StartupError
from tandem_core.pool import Pool
from tandem_core.v1.decoder_pb2_grpc import add_DecoderServicer_to_server
from tandem_core.vitals import Vitals
from tandem_decoder.blocks import BlockPool
from tandem_decoder.budget import EmbeddingBudget
from tandem_decoder.checks import RequestCheck
from tandem_decoder.engine import Engine
from tandem_decoder.fetcher import Fetcher
from tandem_decoder.grammar import Grammars
from tandem_decoder.keeper import Keeper
from tandem_decoder.model.families import Architecture, architecture_of
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.scheduler import Scheduler
from tandem_decoder.service import DecoderService, Queue

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model: str
    host: str
    port: int
    encoder: str
    dtype: str
    kernels: str
    threads: int | None
    max_model_len: int | None
    kv_cache_gb: float
    max_num_batched_tokens: int
    max_num_seqs: int
    max_queued_requests: int
    max_queued_tokens: int
    embedding_budget_gb: float
    replica_timeout: float


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Vitals]:
    encoders = Pool("encoder", settings.encoder, settings.replica_timeout)
    checkpoint = Checkpoint.find(settings.model)
    arch = architecture_of(checkpoint)
    weights = Weights(checkpoint, settings.dtype)
    max_model_len, blocks = _plan_cache(settings, arch, weights.dtype)
    replica = rpc.new_replica(checkpoint, settings.dtype)
    engine = Engine(
        _load(settings, arch, weights, blocks),
        Scheduler(BlockPool(blocks), settings.max_num_batched_tokens, settings.max_num_seqs),
    )
    keeper = Keeper(
        EmbeddingBudget(int(settings.embedding_budget_gb * GB)),
        Fetcher(encoders, replica.fingerprint),
        Grammars(checkpoint, arch.vocabulary),
        engine,
    )
    queue = Queue(
        Admission(settings.max_queued_requests, "requests queued", "--max-queued-requests"),
        Admission(settings.max_queued_tokens, "prompt tokens queued", "--max-queued-tokens"),
    )
    vitals = Vitals("decoder")
    check = RequestCheck(arch, settings.dtype, replica.fingerprint, max_model_len)
    service = DecoderService(replica, vitals, check, queue, keeper, engine)
    vitals.threads, vitals.queues = [engine.progress], service.queues
    address, register = rpc.address(settings.host, settings.port), add_DecoderServicer_to_server
    with engine.running():
        async with (
            encoders.running(),
            rpc.serving("Decoder", register, service, address, vitals, settings.replica_timeout),
        ):
            log.info("Ready on %s, with a KV cache of %d tokens", address, blocks * BLOCK_TOKENS)
            yield vitals


def _plan_cache(settings: Settings, arch: Architecture, dtype: torch.dtype) -> tuple[int, int]:
    """The context length, and how many blocks the cache has."""
    max_model_len = settings.max_model_len or arch.context
    if max_model_len > arch.context:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's context of {arch.context}."
        )
    block_bytes = BLOCK_TOKENS * arch.layers * 2 * arch.kv_heads * arch.head_dim * dtype.itemsize
    blocks = int(settings.kv_cache_gb * GB) // block_bytes
    if blocks * BLOCK_TOKENS < max_model_len:
        needed_gb = (max_model_len // BLOCK_TOKENS + 1) * block_bytes / GB * 1.01
        raise StartupError(
            f"A KV cache of {settings.kv_cache_gb:g} GB holds {blocks * BLOCK_TOKENS} tokens, less "
            f"than one context of {max_model_len}. Raise --kv-cache-gb to {needed_gb:.3g}, or "
            "lower --max-model-len."
        )
    return max_model_len, blocks


def _load(settings: Settings, arch: Architecture, weights: Weights, blocks: int) -> Transformer:
    ops = cpu.choose_ops(settings.kernels, settings.threads)
    if isinstance(ops, NativeOps):
        if arch.head_dim % HEAD_DIM_MULTIPLE:
            raise StartupError(
                f"The C kernels need a head size that is a multiple of {HEAD_DIM_MULTIPLE}, and "
                f"this model's is {arch.head_dim}. Use --kernels torch."
            )
        torch.set_num_threads(1)  # What is left to torch is too small to share out.
    model = Transformer(arch, ops, weights, blocks)
    cpu.keep_freed_memory()
    return model
