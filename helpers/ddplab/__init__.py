"""Learn PyTorch DistributedDataParallel on real processes."""

from ddplab import magic, torch_versions
from ddplab.checkup import doctor
from ddplab.course.progress_views import progress
from ddplab.display import shell, show_note, watched_shell
from ddplab.launcher import arguments, forked, pool
from ddplab.launcher.api import launch
from ddplab.launcher.run import LaunchError, Run, expect_failure
from ddplab.link import Link

__all__ = ["LaunchError", "Link", "Run", "doctor", "expect_failure", "launch", "progress"]

if shell():
    magic.register(shell())

if watched_shell():  # PyTorch loads in the background while the student reads
    (forked if arguments.choose_start_method(None) == "fork" else pool).warm_up()
    if _note := torch_versions.note(torch_versions.installed()):
        show_note(_note)
