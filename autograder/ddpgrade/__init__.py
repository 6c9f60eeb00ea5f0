"""Checks for the course's exercises, and grading for its instructors."""

import os

from ddpgrade.checking import restore
from ddpgrade.checking.api import check, hint, ready, solution
from ddpgrade.checking.questions import check_answer
from ddpgrade.checking.verdict import CheckFailed
from ddplab.display import watched_shell
from ddplab.trace.sites import LIBRARY_FOLDERS

__all__ = ["CheckFailed", "check", "check_answer", "hint", "ready", "solution"]

# A diagnosis points at the student's lines, not at the check that called them.
LIBRARY_FOLDERS.add(os.path.dirname(__file__) + os.sep)

if watched_shell():
    restore.register(watched_shell())
