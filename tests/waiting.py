"""Waiting for what another process brings about."""

import time


def wait_until(condition, describe=lambda: "timed out", seconds=120):
    """Return the first true value of `condition()`, or fail with `describe()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
    return value
