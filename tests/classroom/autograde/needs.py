"""Marks for the isolation tests. In CI, which sets DDPLAB_NO_SKIPS, they run and fail instead."""

import os

import pytest

from ddpgrade.classroom.autograde.bubblewrap import unavailable
from ddpgrade.classroom.autograde.separate_user import can_switch_user

_MAY_SKIP = not os.environ.get("DDPLAB_NO_SKIPS")

needs_bubblewrap = pytest.mark.skipif(
    _MAY_SKIP and bool(unavailable()), reason=f"needs bubblewrap: {unavailable()}"
)
needs_root = pytest.mark.skipif(_MAY_SKIP and not can_switch_user(), reason="needs root on Linux")
