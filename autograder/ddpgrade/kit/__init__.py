"""The check kit: what an exercise's check is written with. docs/writing-a-check.md is its guide.

Every check needs the names here. The others are in `crashes`, `expect`, `training` and `words`.
"""

from ddpgrade.kit.exercises import exercise
from ddpgrade.kit.inputs import PerRank, mine
from ddpgrade.kit.trial import Answer, Trial
from ddpgrade.kit.verdict import Wrong

__all__ = ["Answer", "PerRank", "Trial", "Wrong", "exercise", "mine"]
