"""Learn PyTorch DistributedDataParallel on real processes."""

import sys

from ddplab import magic
from ddplab.checkup import doctor
from ddplab.course.progress_views import progress
from ddplab.display import shell, watched_shell
from ddplab.launcher import forked
from ddplab.launcher.api import launch
from ddplab.launcher.run import LaunchError, Run, expect_failure
from ddplab.link import Link

__all__ = ["LaunchError", "Link", "Run", "doctor", "expect_failure", "launch", "progress"]

if shell():
    magic.register(shell())

if sys.platform == "linux" and watched_shell():
    forked.warm_up()  # PyTorch loads in the server while the student reads
