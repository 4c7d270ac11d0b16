"""Linear attention by the gated delta rule. It keeps a state of fixed size, and no KV cache."""

from torch import Tensor

from tandem_compute.matrices import Matrix, fuse
from tandem_compute.ops import Batch, DeltaInputs, DeltaLayer, DeltaShape, StateCache
from tandem_decoder.model.layer_source import LayerSource


class GatedDelta:
    def __init__(self, source: LayerSource, whole: DeltaShape) -> None:
        ops, width, key_heads = source.ops, source.arch.width, source.shard.delta_key_heads
        heads = _scaled(key_heads, whole.value_heads // whole.key_heads)
        self.shape = whole._replace(key_heads=len(key_heads), value_heads=len(heads))
        keys, values = _scaled(key_heads, whole.key_dim), _scaled(heads, whole.value_dim)
        all_keys = whole.key_heads * whole.key_dim
        all_values = whole.value_heads * whole.value_dim
        channels = [*keys, *(all_keys + k for k in keys), *(2 * all_keys + v for v in values)]

        def projection(name: str, outputs: int, rows: range | list[int]) -> Matrix:
            return source.weights.matrix(f"{source.prefix}in_proj_{name}", outputs, width, rows)

        self._ops = ops
        self._widths = [len(channels), len(values)]
        qkv_z = projection("qkv", whole.channels, channels), projection("z", all_values, values)
        self._qkv_z = ops.linear(fuse(qkv_z), rounds=True)
        # These two are apart from the others, because quantised checkpoints leave them in floats.
        self._b_a = ops.linear(fuse([projection(n, whole.value_heads, heads) for n in "ba"]))
        taps = source.floats("conv1d.weight", whole.channels, 1, whole.taps, rows=channels)
        rates = source.floats("A_log", whole.value_heads, rows=heads)
        if not rates.is_meta:  # See LayerSource.norm.
            # In float32, the last bit of exp could differ between CPUs, and so after a failover.
            rates = rates.double().exp().float()
        self._layer = DeltaLayer(
            self.shape,
            taps[:, 0].T.contiguous().to(ops.device),
            rates.to(ops.device),
            source.floats("dt_bias", whole.value_heads, rows=heads).to(ops.device),
            source.floats("norm.weight", whole.value_dim).to(ops.device),
            source.arch.norm_epsilon,
        )
        self._out = ops.linear(
            source.weights.matrix(f"{source.prefix}out_proj", width, all_values, columns=values),
            rounds=source.rounds_updates,
        )

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: StateCache, batch: Batch
    ) -> Tensor:
        qkv, z = self._qkv_z(x).split_with_sizes(self._widths, dim=1)
        b, a = self._b_a(x).chunk(2, dim=1)
        mixed = self._ops.gated_delta(DeltaInputs(qkv, z, b, a), self._layer, cache, batch)
        return self._out(mixed, residual)


def _scaled(indices: range, factor: int) -> range:
    return range(indices.start * factor, indices.stop * factor)
