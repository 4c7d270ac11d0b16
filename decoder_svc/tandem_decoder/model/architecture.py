"""A language model, in the terms of the shared layers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rope:
    theta: float
    # For each rotated pair of dims, the axis of a position that turns it: time, height or width.
    axes: tuple[int, ...]
    # Whether a pair is dims 2i and 2i + 1, and not one from each half of those that rotate.
    pairs_neighbours: bool = False
    # Dynamic NTK: how many times its own context the model may take, by raising theta.
    stretch: float = 1


@dataclass(frozen=True, slots=True)
class Mixture:
    """Routed experts beside a shared one, in all layers after the first few."""

    dense_layers: int
    experts: int
    chosen: int
    expert_width: int
    shared_width: int
    normalises: bool
    scale: float


@dataclass(frozen=True, slots=True)
class Names:
    """What a checkpoint calls its tensors, without the last `.weight`. These are Llama's."""

    prefix: str  # Of all but the head.
    head: str = "lm_head"
    embeddings: str = "embed_tokens"
    attention_norm: str = "input_layernorm"
    # Three layers, or one whose outputs go by KV head: its queries, its key, its value.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # Two layers, or one with the gate first.
    down: str = "down_proj"
    # Of each head of the queries, and of the keys.
    head_norms: tuple[str, str] | None = None
    # Sandwich norms, of each branch's result before it is added.
    after_attention_norm: str | None = None
    after_mlp_norm: str | None = None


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
    names: Names
    has_qkv_bias: bool
    may_tie: bool  # Whether the embeddings stand in for a head that is not stored.
    planes: int = 1  # In an embedding row. Plane j + 1 is added after layer j.
    mixture: Mixture | None = None

    @property
    def longest_context(self) -> int:
        return int(self.context * self.rope.stretch)
