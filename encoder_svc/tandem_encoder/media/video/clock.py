"""Turns timestamps into the time from each frame to the next. They can be missing, or jump."""

import math
from dataclasses import dataclass

import numpy as np

from tandem_encoder.media.timeline import Floats

CLOCK_JUMP_S = 10  # In a broadcast stream, a longer gap means that the clock has jumped.
_RESTART_S = 0.5  # A smaller step back is only a wrong timestamp.
# A program stream has a timestamp for each pack, and FFmpeg can give it to a nearby frame.
_MISPLACED_FRAMES = 4


@dataclass(frozen=True, slots=True)
class Steps:
    steps_s: Floats
    typical_s: float
    warnings: tuple[str, ...]


def steps_between(clock: Floats, tick_s: float, nominal_s: float, *, can_jump: bool) -> Steps:
    """`clock` is NaN for a frame with no timestamp. `nominal_s` is the headers' step."""
    stamped = np.flatnonzero(~np.isnan(clock))
    spans_s, counts = np.diff(clock[stamped]) * tick_s, np.diff(stamped)
    longest_s = (CLOCK_JUMP_S if can_jump else math.inf) + (counts - 1) * nominal_s
    is_jump = (spans_s > longest_s) | (spans_s < -_RESTART_S)
    excess_s = spans_s - counts * nominal_s
    drift_s = abs(np.cumsum(excess_s[~is_jump])).max(initial=0)

    steps_s = np.full(len(clock) - 1, np.nan)
    has_nominal_rate = (counts > 1).any() and drift_s <= _MISPLACED_FRAMES * nominal_s
    if len(counts) and not has_nominal_rate:
        each_s = np.where(is_jump, np.nan, spans_s / counts)
        steps_s[stamped[0] : stamped[-1]] = np.repeat(each_s, counts)
    credible = steps_s > 0
    typical_s = float(np.median(steps_s[credible])) if credible.any() else nominal_s
    steps_s[~credible] = typical_s

    if not (can_jump and is_jump.any()):
        return Steps(steps_s, typical_s, ())
    first = int(is_jump.argmax())
    at_s = steps_s[: stamped[first + 1]].sum()
    jump_s = spans_s[first] - counts[first] * typical_s
    event = f"pauses for {jump_s:.1f} s" if jump_s > 0 else f"goes back by {-jump_s:.1f} s"
    others = f", and it has {is_jump.sum():,} such jumps in all" if is_jump.sum() > 1 else ""
    warning = (
        f"At {at_s:.2f} s the recording's clock {event}{others}. "
        "The frames' times continue as if there were no jump."
    )
    return Steps(steps_s, typical_s, (warning,))
