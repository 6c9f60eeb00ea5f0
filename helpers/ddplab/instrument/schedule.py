"""Which steps get the checks that read a whole model, and so cost time."""

EVERY_STEP_UNTIL = 32
LONGEST_GAP = 64


def is_examined(step: int) -> bool:
    """True for the first 32 steps, then for every 4th, every 8th from 64, and so on to 64th."""
    return step <= EVERY_STEP_UNTIL or step % min(1 << (step.bit_length() - 4), LONGEST_GAP) == 0
