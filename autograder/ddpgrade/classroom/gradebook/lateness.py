"""How late a submission is, and what that costs under term.toml's rule and nbgrader's plugin."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from nbgrader.plugins import LateSubmissionPlugin
from nbgrader.preprocessors import AssignLatePenalties
from traitlets import TraitError

from ddpgrade.classroom.course import Course, CourseError, NotGraded
from ddpgrade.classroom.term.settings import Penalty

_ASK = "give the times with `ddpgrade collect --times`"


@dataclass(frozen=True)
class Timing:
    """When a submission came and when it was due, as far as these are known."""

    deadline: datetime | None = None  # the student's own, with any extension
    extended: bool = False
    submitted: datetime | None = None
    marked_late: bool | None = None  # the LMS's word, by the lesson's date, where it gave no time

    @property
    def late_by(self) -> timedelta | None:
        """Zero for work that is on time, and None if it is not known."""
        if self.deadline is None or self.marked_late is False:
            return timedelta(0)
        return max(self.submitted - self.deadline, timedelta(0)) if self.submitted else None

    @property
    def late(self) -> bool:
        """Whether the work is known to be late."""
        if self.late_by is None:
            return bool(self.marked_late) and not self.extended
        return bool(self.late_by)


@dataclass(frozen=True)
class LateRules:
    """The penalties that the course has set. Where there are two, the larger one counts."""

    term: Penalty | None
    plugin: Any  # nbgrader's, or None if it takes nothing

    @classmethod
    def of(cls, course: Course) -> "LateRules":
        # nbgrader imports a plugin from the course's folder.
        sys.path.insert(0, str(course.root))
        try:
            quiet = logging.Logger("nbgrader", logging.ERROR)
            step = AssignLatePenalties(config=course.config, log=quiet)
            step.init_plugin()
        except (TraitError, SyntaxError) as error:
            raise CourseError(
                f"The late rule in nbgrader_config.py can't be used: {error}"
            ) from None
        finally:
            sys.path.remove(str(course.root))
        plugin = step.plugin_inst
        idle = type(plugin) is LateSubmissionPlugin and plugin.penalty_method == "none"
        return cls(course.term.penalty, None if idle else plugin)

    def penalty(self, student: str, timing: Timing, scores: Sequence[float], most: float) -> float:
        """The points lost, given each notebook's score. Raises `NotGraded` if a time is needed."""
        if not self.term and not self.plugin:
            return 0.0
        late_by = self._late_by(timing)
        if not late_by:
            return 0.0
        by_term = self.term.points_lost(sum(scores), most, late_by) if self.term else 0.0
        return max(by_term, sum(self._by_plugin(student, score, late_by) for score in scores))

    def _late_by(self, timing: Timing) -> timedelta:
        if timing.late_by is not None:
            return timing.late_by
        if not timing.marked_late:
            raise NotGraded(f"there is a late penalty, and the submission has no time: {_ASK}")
        if timing.extended:
            raise NotGraded(f"it is marked LATE, but may be within the extension: {_ASK}")
        own_plugin = self.plugin and type(self.plugin) is not LateSubmissionPlugin
        if own_plugin or (self.term and self.term.needs_time):
            raise NotGraded(f"it is marked LATE, and the penalty depends on how late: {_ASK}")
        return timedelta(seconds=1)  # The rule takes everything, however late the work is.

    def _by_plugin(self, student: str, score: float, late_by: timedelta) -> float:
        if not self.plugin:
            return 0.0
        name = type(self.plugin).__name__
        try:
            seconds = late_by.total_seconds()
            lost = float(self.plugin.late_submission_penalty(student, score, seconds) or 0)
        except Exception as error:
            raise NotGraded(f"the late rule {name} raises {error!r}") from error
        if math.isnan(lost):
            raise NotGraded(f"the late rule {name} returns nan")
        return min(max(lost, 0.0), score)


def in_words(span: timedelta) -> str:
    """For example "2 days 3 hours". A minute that has begun counts."""
    hours, minutes = divmod(math.ceil(span / timedelta(minutes=1)), 60)
    counts = {"day": hours // 24, "hour": hours % 24, "minute": minutes}
    return " ".join(f"{n} {unit}{'s' * (n > 1)}" for unit, n in counts.items() if n)
