"""How far a right server's logprobs may lie from float32's, by what it rounds."""

from dataclasses import dataclass

# Only the order of sums differs.
FLOAT32_BOUND = 1e-3
# Logits reach 16 to 32, where neighbouring bfloat16 values are 0.125 apart. This is four steps.
_ROUNDED_BOUND = 0.5
# The AWQ kernels keep 15 bits of a group's largest input, so some 13 of a usual one: five more
# than bfloat16 keeps.
_PACKED_BOUND = _ROUNDED_BOUND / 2**5


@dataclass(frozen=True, slots=True)
class Bound:
    logprob: float
    share_exempt: float = 0  # Of an answer's tokens.
    to_tighten: str = ""

    def __str__(self) -> str:
        where = f", at {1 - self.share_exempt:.0%} of tokens or more" if self.share_exempt else ""
        return f"Logprobs must agree within {self.logprob:.2g}{where}."


def bound_for(*, is_float32: bool, rounds_awq_inputs: bool, has_experts: bool) -> Bound:
    # Rounding can tip a router's near-tie, and that token then goes through another expert.
    exempt = 0.25 if has_experts else 0
    if not is_float32:
        return Bound(_ROUNDED_BOUND, exempt, "--dtype float32 --kv-cache-dtype auto")
    if rounds_awq_inputs:
        return Bound(_PACKED_BOUND, exempt, "--kernels torch, and without --server")
    return Bound(FLOAT32_BOUND)
