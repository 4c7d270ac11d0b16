"""How much work each stage does: on a GPU, and in a dry run."""

from dataclasses import dataclass, replace

_LAYER_GIGABYTES = 0.467
_TOKEN_GIGABYTES_IN_A_LAYER = 2048e-9
# The 7B model's embeddings, head and tower, and the working memory of both tiers.
_OTHER_GIGABYTES = 11
_GENERATED_TOKENS = 700  # The first answers grow while the last prompts are computed.


@dataclass(frozen=True)
class Sizes:
    dtype: str = "bfloat16"
    layers: int = 28  # Of the 7B models.
    context: int = 2300  # Tokens in a prompt, or before a decode step.
    step_tokens: int = 2048
    max_model_len: int = 8192
    photo: tuple[int, int] = (1400, 1288)  # 2,300 tokens.
    clip: tuple[int, int] = (448, 252)
    checked_batches: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    timed_batches: tuple[int, ...] = (1, 64, 256)
    served_sequences: int = 64
    answer_tokens: int = 16
    load: int = 12  # Concurrent requests in the checks under load.
    timed_steps: int = 48
    repeats: int = 5
    copied_bytes: int = 1 << 30
    product_side: int = 8192
    product_rows: tuple[int, ...] = (1, 16, 64, 256, 2048)
    delta_shape: tuple[int, ...] = (16, 48, 128, 128, 4)  # Qwen3.5-27B's DeltaShape.

    @property
    def has_flash(self) -> bool:
        """Flash attention needs the same GPUs as bfloat16 does."""
        return self.dtype == "bfloat16"


DRY_RUN = Sizes(
    layers=1,
    context=34,
    step_tokens=32,
    # Long enough that an endless answer outlasts its stage, however slow the CPU is.
    max_model_len=1 << 19,
    photo=(84, 56),
    clip=(84, 56),
    checked_batches=(1, 4),
    timed_batches=(1, 2),
    served_sequences=4,
    answer_tokens=3,
    load=1,
    timed_steps=2,
    repeats=1,
    copied_bytes=1 << 20,
    product_side=64,
    product_rows=(1, 4),
    delta_shape=(1, 2, 16, 16, 4),
)


def for_gpu(gigabytes: float, dtype: str) -> Sizes:
    """A GPU with less memory than an H100 gets fewer layers, and only the batches that fit."""
    full, room = Sizes(dtype=dtype), 0.9 * gigabytes - _OTHER_GIGABYTES
    layers = max(1, min(full.layers, int(room / _LAYER_GIGABYTES)))
    room -= layers * _LAYER_GIGABYTES
    each = (full.context + _GENERATED_TOKENS) * layers * _TOKEN_GIGABYTES_IN_A_LAYER
    batches = tuple(batch for batch in full.timed_batches if batch == 1 or batch * each <= room)
    return replace(full, layers=layers, timed_batches=batches)
