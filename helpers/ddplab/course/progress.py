"""A student's progress through the course, from what checks and questions have saved."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ddplab.analysis.words import text_table
from ddplab.course import find_course, lessons_folder, progress_file
from ddplab.course.outline import Outline, lesson_names, outline
from ddplab.display import show, show_note
from ddplab.display.markup import card, escape, prose, table

_HEADINGS = ("Lesson", "Exercises passed", "Questions answered", "Practice solved")


@dataclass(frozen=True)
class Count:
    """How many of a lesson's exercises or questions are done."""

    done: int
    total: int

    def __str__(self) -> str:
        tick = " (all)" if self.done == self.total else ""
        return f"{self.done} of {self.total}{tick}" if self.total else "-"


@dataclass(frozen=True)
class LessonProgress:
    """How far a student is in one lesson. `next` is None when nothing is left to do there."""

    outline: Outline
    exercises: Count
    questions: Count
    practice: Count
    next: str | None
    notices: tuple[str, ...]

    @property
    def counts(self) -> list[str]:
        return [str(self.exercises), str(self.questions), str(self.practice)]


def progress(folder: str | os.PathLike[str] | None = None) -> None:
    """Show the exercises passed, the questions answered and what is next. Runs nothing."""
    course = find_course(folder)
    lessons = course_progress(course)
    show(_text(lessons), _html(lessons, Path(os.path.relpath(course)).as_posix()))
    for lesson in lessons:
        for notice in lesson.notices:
            show_note(f"{lesson.outline.name}: {notice}", "caution")


def course_progress(course: Path) -> list[LessonProgress]:
    """The progress in every lesson that is installed or in the student's folder."""
    installed = lessons_folder()
    names = sorted({*lesson_names(course), *lesson_names(installed)})
    return [lesson_progress(course / name, installed / name) for name in names]


def lesson_progress(folder: Path, installed: Path) -> LessonProgress:
    """The progress in the student's `folder` of one lesson, whose original is in `installed`."""
    notices = []
    # The student's own notebook comes first, since it may be older than the installed one.
    lesson = outline(folder)
    if lesson is None and (folder / f"{folder.name}.ipynb").exists():
        notices.append(f"the notebook can't be read. `ddplab fresh {folder.name}` gets a new one.")
    elif lesson is None:
        notices.append("the notebook is missing. `ddplab start` adds it.")
    if lesson is None or not lesson.tasks:
        lesson = outline(installed) or lesson or Outline(folder.name, folder.name)

    kept = progress_file.read(folder)
    checked, tried = (kept.sections.get(section, {}) for section in ("exercises", "questions"))
    exercises = [task for task in lesson.tasks if task not in lesson.questions]
    passed = [task for task in exercises if _field(checked, task, "passed") is True]
    answered = [task for task in lesson.questions if _field(checked, task, "answered") is True]
    try:
        practice = _practice_ids(folder)
    except (ValueError, OSError) as error:
        practice = []
        notices.append(str(error))
    solved = [name for name in practice if _field(tried, name, "solved") is True]

    waiting = [
        f"{'question' if task in lesson.questions else 'exercise'} `{task}`"
        for task in lesson.tasks
        if task not in (*passed, *answered)
    ] + [
        f"practice question `{name}`"
        for name in practice
        if name not in solved and not _field(tried, name, "attempts")
    ]
    return LessonProgress(
        lesson,
        Count(len(passed), len(exercises)),
        Count(len(answered), len(lesson.questions)),
        Count(len(solved), len(practice)),
        next(iter(waiting), None),
        tuple(filter(None, [*notices, kept.notice])),
    )


def _practice_ids(folder: Path) -> list[str]:
    if not (folder / "questions.toml").exists():
        return []
    from ddplab.quiz import question_ids

    return list(question_ids(folder))


def _field(entries: dict[str, Any], key: str, field: str) -> Any:
    entry = entries.get(key)
    return entry.get(field) if isinstance(entry, dict) else None


def _upcoming(lessons: list[LessonProgress]) -> LessonProgress | None:
    return next((lesson for lesson in lessons if lesson.next), None)


_FINISHED = "Every exercise has passed, and every question has an answer."


def _text(lessons: list[LessonProgress]) -> str:
    rows = [_HEADINGS, *((lesson.outline.name, *lesson.counts) for lesson in lessons)]
    at = _upcoming(lessons)
    last_line = f"Next: {at.next} in {at.outline.notebook}" if at else _FINISHED
    return f"{text_table(rows)}\n\n{last_line}"


def _html(lessons: list[LessonProgress], course: str) -> str:
    def link(lesson: Outline) -> str:
        return f'<a href="{quote(f"{course}/{lesson.notebook}")}">{escape(lesson.title)}</a>'

    rows = [[f"<b>{heading}</b>" for heading in _HEADINGS]]
    rows += [[link(lesson.outline), *lesson.counts] for lesson in lessons]
    at = _upcoming(lessons)
    if at is None:
        return card("pass", f"<b>{_FINISHED}</b>{table(rows, 'font-size:14px')}")
    headline = f"<b>Next:</b> {prose(str(at.next))} in {link(at.outline)}"
    return card("info", headline + table(rows, "font-size:14px"))
