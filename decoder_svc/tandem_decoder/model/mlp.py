"""The second half of a layer: one MLP, or a mixture of experts."""

import torch
from torch import Tensor

from tandem_compute.loading.stacks import unstacked
from tandem_compute.matrices import Matrix, fuse
from tandem_compute.ops import Activation, Routing
from tandem_decoder.model.architecture import MoeConfig
from tandem_decoder.model.layer_source import LayerSource


class Mlp:
    def __init__(self, source: LayerSource, width: int, own: range) -> None:
        gate_up, down = _mlp_weights(source, width, own)
        self._gate_up = source.ops.linear(gate_up, activation=Activation.SWIGLU, rounds=True)
        self._down = source.ops.linear(down, rounds=source.rounds_updates)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x), residual)


class MixtureOfExperts:
    def __init__(self, source: LayerSource, mixture: MoeConfig) -> None:
        ops, count, width, names = source.ops, mixture.experts, source.arch.width, source.arch.names
        self._ops = ops
        if mixture.softmax:
            bias = torch.zeros(count, device=ops.device)
        else:
            bias = source.floats("gate.e_score_correction_bias", count).to(ops.device)
        routing = Routing(
            bias, mixture.experts_per_token, mixture.normalises, mixture.scale, mixture.softmax
        )
        self._router = ops.linear(source.floats("gate.weight", count, width))
        experts, inner, own = source.within("experts"), mixture.expert_width, source.shard.expert
        with unstacked(source.weights, experts.prefix, count, width, inner):
            weights = (_mlp_weights(experts.within(str(n)), inner, own) for n in range(count))
            self._routed = ops.experts(routing, weights)
        self._shared = self._shared_gate = None
        if mixture.shared_width:
            shared = source.within(names.shared_expert)
            self._shared = Mlp(shared, mixture.shared_width, source.shard.shared_expert)
        if gate := names.shared_expert_gate:
            self._shared_gate = ops.linear(source.floats(f"{gate}.weight", 1, width))

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self._shared and self._shared_gate:
            residual = self._ops.gate(self._shared(x, None), self._shared_gate(x), residual)
        elif self._shared:
            residual = self._shared(x, residual)
        return self._routed(x, self._router(x), residual)


def _mlp_weights(source: LayerSource, width: int, own: range) -> tuple[Matrix, Matrix]:
    names, outer, matrix = source.arch.names, source.arch.width, source.weights.matrix
    layers = [source.prefix + name for name in names.gate_up]
    if len(layers) == 2:
        gate_up = fuse([matrix(layer, width, outer, own) for layer in layers])
    else:
        gate_up = matrix(layers[0], 2 * width, outer, [*own, *(width + row for row in own)])
    return gate_up, matrix(source.prefix + names.down, outer, width, columns=own)
