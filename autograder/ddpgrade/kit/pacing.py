"""Holding one rank back, so that a rank which doesn't wait for it is seen not waiting."""

import threading
import time

from ddpgrade.kit.aliases import rebind

_ROUNDS = 2_000_000  # tens of milliseconds, where a rank that doesn't wait needs one or two


def let_the_others_run() -> None:
    """In a rank: give every other rank the time to get as far as it can.

    This computes, and doesn't sleep. A busy machine shares out its processors evenly, so there
    the pause grows by as much as the other ranks slow down.
    """
    for _ in range(_ROUNDS):
        pass


def shorten_sleeps() -> None:
    """In a rank: from now on, a `time.sleep` can't stand in for waiting for another rank.

    The first sleep is cut to a millisecond, and each later one may be twice as long. So a loop
    that polls still works, and still has about as long as it asked for before it gives up.
    """
    sleep, limit = time.sleep, 0.001

    def shortened(seconds: float) -> None:
        nonlocal limit
        if seconds > limit and threading.current_thread() is threading.main_thread():
            seconds, limit = limit, 2 * limit
        sleep(seconds)

    time.sleep = rebind(sleep, shortened)  # type: ignore[assignment]
