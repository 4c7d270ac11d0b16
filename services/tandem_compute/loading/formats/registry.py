"""The formats that a checkpoint's config allows."""

from collections.abc import Callable, Iterator

from tandem_compute.loading.formats.awq import Awq
from tandem_compute.loading.formats.base import Format
from tandem_compute.loading.formats.fp8 import SCALE_NAMES, Fp8
from tandem_compute.loading.formats.gptq import Gptq
from tandem_compute.loading.formats.pack_quantized import PackQuantized
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.quantization import Scheme

# Tandem takes shapes from the config, and quantises neither activations nor the KV cache by these.
UNUSED_SUFFIXES = (
    ".weight_shape",
    ".input_zero_point",
    "activation_scale",
    *(f".{name}_scale" for name in ("input", "output", "q", "k", "v", "kv", "prob")),
)
_FOUR_BITS: dict[str, Callable[[Scheme], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "pack-quantized": PackQuantized,
}


def formats_of(checkpoint: Checkpoint) -> Iterator[Format]:
    """Those with zero points come first, because a layer takes the first format that fits."""
    for scheme in sorted(checkpoint.schemes(), key=lambda scheme: not scheme.has_zeros):
        if scheme.layout == "fp8":
            yield from (Fp8(scheme, name, dims) for name in SCALE_NAMES for dims in (2, 1, 0))
        else:
            yield _FOUR_BITS[scheme.layout](scheme)
