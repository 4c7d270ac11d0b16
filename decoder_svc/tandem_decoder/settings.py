"""The decoder's settings. Each field is a flag; see tandem_core.runtime.settings."""

from dataclasses import dataclass

from click import Choice

from tandem_core.contract import MAX_BUFFERED_TOKENS
from tandem_core.runtime.flags import AMOUNT, COUNT, PORT, Integer, PositiveNumber, setting
from tandem_core.runtime.settings import ComputeSettings, EncoderPoolSettings, TierSettings


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """These fit a model into memory, so `tandem ask`, `batch` and `bench` take them too."""

    max_model_len: int | None = setting(
        COUNT,
        None,
        "The most tokens in a prompt and its answer. By default, the model's limit, or what fits.",
    )
    kv_cache_gb: float | None = setting(
        AMOUNT,
        None,
        "Memory for the KV cache. By default, what a GPU has left; on a CPU, up to 2 or a context.",
    )
    kv_cache_fraction: float | None = setting(
        PositiveNumber(maximum=1),
        None,
        "In place of --kv-cache-gb: the KV cache's share of the memory that the weights leave.",
    )
    state_cache_gb: float | None = setting(
        AMOUNT,
        None,
        "Memory for recurrent states. By default, 1/3 of what weights leave; on a CPU, up to 2.",
    )
    kv_cache_dtype: str = setting(Choice(["auto", "int8"]), "auto", "auto is the same as --dtype.")
    tensor_parallel_size: int | None = setting(
        Integer(1, 64), None, "Split each decoder across this many ranks.", short_name="tp"
    )
    gpu_memory_utilization: float = setting(
        PositiveNumber(maximum=1), 0.9, "The fraction of each GPU's memory to use."
    )


@dataclass(frozen=True, kw_only=True)
class Settings(MemorySettings, ComputeSettings, EncoderPoolSettings, TierSettings):
    port: int = setting(PORT, 50053, "The gRPC port.", set_by_launcher=True)
    max_num_batched_tokens: int | None = setting(
        COUNT,
        None,
        "The most tokens in one step. By default, 2048 on a GPU. On a CPU it is 256, with at most "
        "64 prompt tokens while other requests decode.",
    )
    max_num_seqs: int | None = setting(
        COUNT,
        None,
        "The most requests in one step. By default, 4 for each GB of GPU memory, from 64 to 256.",
    )
    flash_prefill: bool = setting(
        bool, False, "On a GPU, use torch's flash attention for the longest prompt in each step."
    )
    disable_cuda_graphs: bool = setting(
        bool, False, "On a GPU, launch each kernel separately. This is slower."
    )
    max_triton_rows: int | None = setting(
        Integer(0),
        None,
        "On a GPU, matmuls with more rows use cuBLAS. By default 1, or 256 for quantised layers "
        "(32 on a T4).",
    )
    stream_interval: int = setting(
        Integer(1, MAX_BUFFERED_TOKENS),
        MAX_BUFFERED_TOKENS,
        "When steps are fast, send up to this many tokens in one message.",
    )
    max_queued_requests: int | None = setting(
        COUNT,
        None,
        "The most requests that may wait. Above it, new requests get 429. By default, 4 times "
        "--max-num-seqs, and at least 256.",
    )
    max_queued_tokens: int | None = setting(
        COUNT,
        None,
        "The most prompt tokens that may wait. Above it, new requests get 429. By default, 2048 "
        "times --max-num-seqs, and at least 131072.",
    )
    embedding_budget_gb: float | None = setting(
        AMOUNT,
        None,
        "Host memory for embeddings that are not yet in the KV cache. By default, 1/16 of the "
        "machine's memory, and at least 1. With under 4 GB, a quarter.",
    )
