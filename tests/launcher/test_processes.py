"""`kill_tree`, on shells and `sleep`."""

import os
import subprocess

import psutil

from ddplab.launcher.processes import kill_tree
from tests.launcher.test_cleanup import is_gone
from tests.waiting import wait_until

# A child, a child in a session of its own, and an orphan that stays in the shell's group.
FAMILY = "sleep 300 & echo $!; setsid sleep 300 & echo $!; (sleep 300 & echo $!); echo; wait"


def test_descendants_and_orphans_of_the_group_are_killed_and_nothing_else():
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with (
        psutil.Popen(["sh", "-c", FAMILY], **options) as shell,
        psutil.Popen(["sleep", "300"]) as bystander,
    ):
        try:
            child, leader, orphan = map(int, iter(shell.stdout.readline, b"\n"))
            wait_until(lambda: os.getsid(leader) == leader)
            kill_tree([shell])
            assert all(map(is_gone, (shell.pid, child, leader)))
            wait_until(lambda: is_gone(orphan))
            assert not is_gone(bystander.pid)
        finally:
            bystander.kill()


def test_a_process_that_has_ended_is_skipped_and_the_next_is_killed():
    with psutil.Popen(["true"]) as ended, psutil.Popen(["sleep", "300"]) as running:
        ended.wait()
        kill_tree([ended, running])
        assert running.wait(10) == -9
