"""The CPU sampler's random numbers, for a whole batch at once.

Each is `np.random.default_rng([seed, choice, position]).random()`. Seeded answers must not change
between releases, so the key stays. But numpy seeds only one generator at a time, and for a large
batch that takes longer than the rest of the step. So this module computes the same values with
arrays. The constants are those of numpy's SeedSequence and PCG64.
"""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]


def _powers(first: int, factor: int, count: int) -> Words:
    return np.array([[first * factor**n % 2**32] for n in range(count)], np.uint32)


_KEY_CONSTANTS = _powers(0x43B0D7E5, 0x931E8875, 17)
_STATE_CONSTANTS = _powers(0x8B51F9DD, 0x58F38DED, 9)
_MIX_LEFT, _MIX_RIGHT = 0xCA01F9DD, 0x4973F715
_PCG_FACTOR = 0x2360ED051FC65DA44385DF649FCCF645
_LOW_128_BITS = 2**128 - 1


def uniforms(
    seeds: NDArray[np.uint64], choices: NDArray[np.uint64], positions: NDArray[np.uint64]
) -> NDArray[np.float64]:
    # A seed takes two 32-bit words only if it needs them. The key is padded to four words.
    upper = seeds >> 32
    with_one, with_two = (seeds, choices, positions, upper), (seeds, upper, choices, positions)
    words = _seed_words(np.where(upper == 0, with_one, with_two).astype(np.uint32))
    states = np.array([_pcg_state(*row) for row in words.tolist()], np.uint64)
    high, low = states.T
    mixed, turn = high ^ low, high >> 58
    output = mixed >> turn | mixed << ((64 - turn) & 63)
    return np.asarray((output >> 11) * 2.0**-53)


def _seed_words(key: Words) -> NDArray[np.uint64]:
    """SeedSequence: four 64-bit words for each column of `key`."""
    pool = _hash(key, _KEY_CONSTANTS[:5])
    for source in range(4):
        others, first = [row for row in range(4) if row != source], 4 + 3 * source
        hashed = _hash(pool[source], _KEY_CONSTANTS[first : first + 4])
        mixed = pool[others] * _MIX_LEFT - hashed * _MIX_RIGHT
        pool[others] = mixed ^ mixed >> 16
    halves = _hash(np.concatenate([pool, pool]), _STATE_CONSTANTS).astype(np.uint64)
    return np.asarray(halves[0::2] | halves[1::2] << 32).T


def _hash(values: Words, constants: Words) -> Words:
    product = (values ^ constants[:-1]) * constants[1:]
    return np.asarray(product ^ product >> 16)


def _pcg_state(high: int, low: int, stream_high: int, stream_low: int) -> tuple[int, int]:
    """PCG64's state at its first output, as two halves. numpy has no 128-bit integers."""
    increment = stream_high << 65 | stream_low << 1 | 1
    seeded = (increment + (high << 64 | low)) * _PCG_FACTOR + increment
    return divmod((seeded * _PCG_FACTOR + increment) & _LOW_128_BITS, 2**64)
