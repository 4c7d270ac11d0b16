"""How much a correct server's logprobs may differ from those of transformers in float32."""

from dataclasses import dataclass

# In float32, only the order of additions differs.
FLOAT32_BOUND = 1e-3
# Logits reach 16 to 32, where adjacent bfloat16 values are 0.125 apart. Allow four such steps.
_16_BIT_BOUND = 0.5
# The 4-bit kernels keep 15 bits of a group's largest input, and about 13 bits of a typical input.
# That is five bits more than bfloat16 keeps.
_4_BIT_BOUND = _16_BIT_BOUND / 2**5


@dataclass(frozen=True, slots=True)
class Bound:
    logprob: float
    exempt_fraction: float = 0  # This fraction of an answer's tokens may exceed the bound.
    tighter_flags: str = ""  # The flags that would allow a tighter bound.

    def __str__(self) -> str:
        where = ""
        if self.exempt_fraction:
            where = f", at {1 - self.exempt_fraction:.0%} of tokens or more"
        return f"Logprobs must agree within {self.logprob:.2g}{where}."


def bound_for(*, is_float32: bool, rounds_inputs: bool, has_experts: bool) -> Bound:
    # When two experts have almost the same score, rounding can make the router pick the other.
    exempt = 0.25 if has_experts else 0
    if not is_float32:
        return Bound(_16_BIT_BOUND, exempt, "--dtype float32 --kv-cache-dtype auto")
    if rounds_inputs:
        return Bound(_4_BIT_BOUND, exempt, "--kernels torch, and without --server")
    return Bound(FLOAT32_BOUND)
