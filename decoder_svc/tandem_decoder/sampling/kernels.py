"""The Triton kernels of the GPU sampler. None of them sorts the vocabulary.

Sums over the vocabulary use integers, so they do not depend on the order in which a kernel adds.
"""

import triton
import triton.language as tl

# The columns of `settings`, a float64 table with one row for each row of logits.
SLOT, MASK, UNIFORM, TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, COLUMNS = (
    tl.constexpr(column) for column in range(11)
)
ONE = tl.constexpr(2.0**40)  # A weight of 1. The sum of 2^22 such weights fits in 63 bits.
# A token's entry in `counts` is IN_PROMPT if the prompt has it, plus IN_ANSWER for each use after.
IN_PROMPT, IN_ANSWER = tl.constexpr(1), tl.constexpr(2)
NOT_FINITE = tl.constexpr(-1)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def adjust_scores(
    logits: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Applies the penalties and the grammar's bit mask to one tile of one row."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = ids < VOCABULARY
    settings += row * COLUMNS
    repetition = tl.load(settings + REPETITION).to(tl.float32)
    presence = tl.load(settings + PRESENCE).to(tl.float32)
    frequency = tl.load(settings + FREQUENCY).to(tl.float32)
    slot, mask = tl.load(settings + SLOT).to(tl.int64), tl.load(settings + MASK).to(tl.int64)

    score = tl.load(logits + row * VOCABULARY + ids, inside, other=0.0)
    count = tl.load(counts + slot * VOCABULARY + ids, inside, other=0)
    score *= tl.where(count > 0, tl.where(score < 0, repetition, 1 / repetition), 1.0)
    times = (count // IN_ANSWER).to(tl.float32)
    score -= tl.where(times > 0, presence + frequency * times, 0.0)
    if mask >= 0:
        bits = tl.load(masks + mask * ((VOCABULARY + 7) // 8) + ids // 8, inside, other=0)
        score = tl.where((bits.to(tl.int32) >> (ids % 8) & 1) == 1, score, -_INFINITY)
    tl.store(scores + row * VOCABULARY + ids, score, inside)


@triton.jit
def choose_tokens(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    token_ids: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Chooses one row's token, and counts it. A temperature of 0 is greedy."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    scores += row * VOCABULARY
    settings += row * COLUMNS

    best, worst = tl.full((), -_INFINITY, tl.float32), tl.full((), _INFINITY, tl.float32)
    chosen, not_finite = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids, score = _tile(scores, first, VOCABULARY, TILE)
        logit = tl.load(logits + ids, ids < VOCABULARY, other=0.0)
        not_finite += tl.sum(tl.where(tl.abs(logit) < _INFINITY, 0, 1))
        top = tl.max(score)
        chosen = tl.where(top > best, tl.min(tl.where(score == top, ids, VOCABULARY - 1)), chosen)
        best = tl.maximum(best, top)
        worst = tl.minimum(worst, tl.min(tl.where(score > -_INFINITY, score, _INFINITY)))

    can_draw = (not_finite == 0) & (tl.abs(best) < _INFINITY)
    if can_draw & (tl.load(settings + TEMPERATURE) > 0):
        chosen = _draw(scores, settings, worst, best, VOCABULARY, TILE)
    tl.store(token_ids + row, tl.where(not_finite == 0, chosen, NOT_FINITE))
    count = counts + tl.load(settings + SLOT).to(tl.int64) * VOCABULARY + chosen
    tl.store(count, tl.load(count) + IN_ANSWER)


@triton.jit
def _draw(
    scores: tl.tensor,
    settings: tl.tensor,
    worst: tl.tensor,
    best: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Applies top_k, top_p and min_p in that order, and draws one of the tokens that are left.

    Those are the tokens that score above `cutoff`, and the first `ties` that score exactly that.
    """
    temperature = tl.load(settings + TEMPERATURE).to(tl.float32)
    top_k, top_p = tl.load(settings + TOP_K).to(tl.int64), tl.load(settings + TOP_P)
    zero = tl.zeros((), tl.int64)
    cutoff, ties = worst, zero + VOCABULARY
    if top_k < VOCABULARY:
        cutoff, ties = _find_cutoff(scores, cutoff, best, None, top_k, VOCABULARY, TILE)
    if top_p < 1:
        mass, _ = _scan(scores, best, temperature, cutoff, ties, zero, zero, VOCABULARY, TILE)
        target = tl.minimum(tl.ceil(top_p * mass.to(tl.float64)).to(tl.int64), mass)
        cutoff, missing = _find_cutoff(scores, cutoff, best, temperature, target, VOCABULARY, TILE)
        each = tl.maximum(_weight(cutoff, best, temperature), 1)
        ties = (missing + each - 1) // each
    least = (tl.load(settings + MIN_P) * ONE).to(tl.int64)
    total, _ = _scan(scores, best, temperature, cutoff, ties, least, zero, VOCABULARY, TILE)
    point = (tl.load(settings + UNIFORM) * total.to(tl.float64)).to(tl.int64)
    point = tl.minimum(point, total - 1)
    _, chosen = _scan(scores, best, temperature, cutoff, ties, least, point, VOCABULARY, TILE)
    return chosen


@triton.jit
def _find_cutoff(
    scores: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    target: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Finds by bisection the highest score such that the tokens from it upwards weigh `target`.

    Also returns how much of `target` the tokens with exactly that score must give. Without a
    temperature, every token weighs 1.
    """
    high, above_high = best, tl.zeros((), tl.int64)
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low <= middle) & (middle < high), middle, low)  # Rounding can miss.
        # The bounds move to scores that tokens have, so each round excludes at least one score.
        above, next_higher, next_lower = tl.zeros((), tl.int64), high, low
        for first in range(0, VOCABULARY, TILE):
            _, score = _tile(scores, first, VOCABULARY, TILE)
            is_above = score > middle
            if temperature is None:
                above += tl.sum(is_above.to(tl.int32))
            else:
                above += tl.sum(tl.where(is_above, _weight(score, best, temperature), 0))
            next_higher = tl.minimum(next_higher, tl.min(tl.where(is_above, score, _INFINITY)))
            next_lower = tl.maximum(next_lower, tl.max(tl.where(is_above, -_INFINITY, score)))
        if above >= target:
            low = next_higher
        else:
            high, above_high = next_lower, above
    return low, target - above_high


@triton.jit
def _scan(
    scores: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,
    ties: tl.tensor,
    least: tl.tensor,
    point: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the kept tokens' total weight, and the token at which the sum passes `point`."""
    total, chosen = tl.zeros((), tl.int64), tl.full((), VOCABULARY - 1, tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids, score = _tile(scores, first, VOCABULARY, TILE)
        is_tie = (score == cutoff).to(tl.int32)
        is_kept = (score > cutoff) | ((is_tie == 1) & (tl.cumsum(is_tie, 0) <= ties))
        weight = _weight(score, best, temperature)
        weight = tl.where(is_kept & (weight >= least), weight, 0)
        has_passed = total + tl.cumsum(weight, 0) > point
        chosen = tl.minimum(chosen, tl.min(tl.where(has_passed, ids, VOCABULARY)))
        total += tl.sum(weight)
        ties -= tl.sum(is_tie)
    return total, chosen


@triton.jit
def _tile(
    scores: tl.tensor, first: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    ids = first + tl.arange(0, TILE)
    return ids, tl.load(scores + ids, ids < VOCABULARY, other=-_INFINITY)


@triton.jit
def _weight(score: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return (tl.exp((score - best) / temperature) * ONE + 0.5).to(tl.int64)
