"""Which steps get the checks that read a whole model, and so cost time."""

import itertools

EVERY_STEP_UNTIL = 32
LONGEST_GAP = 64


def is_examined(step: int) -> bool:
    """True for the first 32 steps, then for every 4th, every 8th from 64, and so on to 64th."""
    return step <= EVERY_STEP_UNTIL or step % min(1 << (step.bit_length() - 4), LONGEST_GAP) == 0


def next_examined(step: int) -> int:
    """The first examined step from this one on, so that the steps until then needn't ask."""
    return next(filter(is_examined, itertools.count(step)))
