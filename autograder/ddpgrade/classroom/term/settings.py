"""What term.toml may hold: which lessons are taught, their points and dates, and the late rule."""

import math
from datetime import date, datetime, timedelta, tzinfo
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from ddpgrade.classroom.term.times import BadTime, NoZone, parse_time, parse_zone

VERSION = 1

Points = Annotated[float, Field(ge=0, le=1_000_000)]
Maximum = Annotated[float, Field(gt=0, le=1_000_000)]
Percent = Annotated[float, Field(gt=0, le=100)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Penalty(_Table):
    """The [late] table: what late work loses. It is all of the score, or so much by the day."""

    rule: Literal["zero", "per_day"] = "per_day"
    percent_per_day: Percent | None = None
    max_percent: Percent = 100
    grace_minutes: Annotated[float, Field(ge=0, le=525_600)] = 0

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.rule == "zero" and {"percent_per_day", "max_percent"} & self.model_fields_set:
            raise ValueError('has rule = "zero", which takes all the points, and a percentage too')
        if self.rule == "per_day" and self.percent_per_day is None:
            raise ValueError('needs percent_per_day, or rule = "zero"')
        return self

    @property
    def needs_time(self) -> bool:
        """Whether it matters how late the work is, and not only that it is late."""
        return self.rule == "per_day" or self.grace_minutes > 0

    def points_lost(self, score: float, maximum: float, late: timedelta) -> float:
        """What work that came `late` after its due date loses, which is at most its score.

        Each day that has begun since the grace period ended costs a share of the maximum.
        """
        days = math.ceil((late - timedelta(minutes=self.grace_minutes)) / timedelta(days=1))
        if days <= 0:
            return 0.0
        if self.percent_per_day is None:
            return score
        return min(score, maximum * min(days * self.percent_per_day, self.max_percent) / 100)


def _as_text(value: Any) -> Any:
    """TOML has times of its own, written without quotes. They are read like any other."""
    return value.isoformat() if isinstance(value, date) else value


def _zone_name(name: str) -> str:
    try:
        parse_zone(name)
    except BadTime as error:
        raise ValueError(f"is {name!r}, which {error}") from None
    return name


class LessonSettings(_Table):
    """One [lessons.NAME] table."""

    due: Annotated[str | None, BeforeValidator(_as_text)] = None
    out_of: Maximum | None = None
    points: dict[str, Points] = {}


class Term(_Table):
    """The whole of term.toml. `Term()` is a course that has none."""

    version: int = VERSION
    timezone: Annotated[str, AfterValidator(_zone_name)] | None = None
    taught_lessons: Annotated[list[str] | None, Field(alias="taught", min_length=1)] = None
    each_out_of: Annotated[Maximum | None, Field(alias="out_of")] = None
    penalty: Annotated[Penalty | None, Field(alias="late")] = None
    lessons: dict[str, LessonSettings] = {}

    @model_validator(mode="after")
    def _dates_can_be_read(self) -> Self:
        for lesson, settings in self.lessons.items():
            try:
                self.due(lesson)
            except BadTime as error:
                advice = '. Set timezone = "Europe/Berlin", or yours, at the top of the file'
                raise ValueError(
                    f"lessons.{lesson}.due is {settings.due!r}, which {error}"
                    + (advice if isinstance(error, NoZone) else "")
                ) from None
        return self

    @property
    def zone(self) -> tzinfo | None:
        """The zone in which times are shown, and read if they name none. None if none is set."""
        return parse_zone(self.timezone) if self.timezone else None

    def taught(self, lesson: str) -> bool:
        return self.taught_lessons is None or lesson in self.taught_lessons

    def out_of(self, lesson: str) -> float | None:
        """The maximum that the lesson's score is scaled to, or None if it isn't scaled."""
        return self._of(lesson).out_of or self.each_out_of

    def points(self, lesson: str) -> dict[str, float]:
        """The points that replace the master's, by grade id."""
        return dict(self._of(lesson).points)

    def due(self, lesson: str) -> datetime | None:
        """The due date written in the file. `due.deadline` gives the one in force."""
        text = self._of(lesson).due
        return None if text is None else parse_time(text, self.zone)

    def _of(self, lesson: str) -> LessonSettings:
        return self.lessons.get(lesson) or LessonSettings()
