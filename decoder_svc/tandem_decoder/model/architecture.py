"""Describes a language model in the same way for every family."""

from dataclasses import dataclass

from tandem_compute.ops import DeltaShape


@dataclass(frozen=True, slots=True)
class Rope:
    theta: float
    # For each rotated pair of dims, the position axis that it uses: time, height or width.
    axes: tuple[int, ...]
    # True if a pair is dims 2i and 2i + 1 (GPT-J style), and not one from each half (NeoX style).
    pairs_neighbours: bool = False
    # The factor of dynamic NTK scaling, which extends the context by raising theta.
    scaling_factor: float = 1


@dataclass(frozen=True, slots=True)
class MoeConfig:
    """A mixture of experts, in all layers after `dense_layers`."""

    dense_layers: int
    experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int  # 0 if there is no shared expert.
    normalises: bool
    scale: float
    softmax: bool = False  # Otherwise the scores are sigmoids, and a stored bias shifts the choice.


@dataclass(frozen=True, slots=True)
class DeltaConfig:
    """The layers that have a gated-delta recurrence in place of attention."""

    layers: frozenset[int]
    shape: DeltaShape


@dataclass(frozen=True, slots=True)
class TensorNames:
    """A checkpoint's tensor names, without the final `.weight`. The defaults are Llama's."""

    prefix: str  # Comes before every name except `head`.
    head: str = "lm_head"
    embeddings: str = "embed_tokens"
    attention_norm: str = "input_layernorm"
    # Three layers, or one fused layer that is ordered by KV head: its queries, key and value.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # Two layers, or one with the gate first.
    down: str = "down_proj"
    # The per-head norms of the queries and of the keys (QK norm).
    head_norms: tuple[str, str] | None = None
    # Sandwich norms, which apply to a sublayer's output before the residual is added.
    after_attention_norm: str | None = None
    after_mlp_norm: str | None = None
    shared_expert: str = "shared_experts"
    shared_expert_gate: str | None = None  # The sigmoid of its one output scales the shared expert.
    skipped: tuple[str, ...] = ()  # The full prefixes of tensors that generation does not need.


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope: Rope
    names: TensorNames
    has_qkv_bias: bool
    may_tie: bool  # Whether the config allows the head to be tied to the embeddings.
    planes: int = 1  # Vectors per embedding row. DeepStack adds plane j + 1 after layer j.
    mixture: MoeConfig | None = None
    delta: DeltaConfig | None = None
    # Whether each head of the query projection is followed by a gate for that head's result.
    gates_attention: bool = False
    norms_add_one: bool = False  # Whether an RMSNorm scales by 1 + its stored weight.

    @property
    def longest_context(self) -> int:
        return int(self.context * self.rope.scaling_factor)
