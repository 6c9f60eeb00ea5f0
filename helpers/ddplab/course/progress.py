"""A student's progress through the course, from what checks and questions have saved."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddplab.course import lessons_folder, progress_file
from ddplab.course.outline import Outline, Task, TaskKind, lesson_names, outline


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
    """How far a student is in one lesson. `changed` is when they last did something there, or 0."""

    outline: Outline
    exercises: Count
    questions: Count
    practice: Count
    waiting: tuple[Task, ...]  # what is left to do: the graded tasks, and then the practice
    changed: float
    notices: tuple[str, ...]

    @property
    def counts(self) -> tuple[Count, Count, Count]:
        return self.exercises, self.questions, self.practice


def course_progress(course: Path) -> list[LessonProgress]:
    """The progress in every lesson that is installed or in the student's folder."""
    installed = lessons_folder()
    names = sorted({*lesson_names(course), *lesson_names(installed)})
    return [lesson_progress(course / name, installed / name) for name in names]


def upcoming(lessons: list[LessonProgress]) -> LessonProgress | None:
    """The lesson that was last worked on, or the first after it that has something left to do."""
    latest = max(range(len(lessons)), key=lambda index: lessons[index].changed, default=0)
    return next((lesson for lesson in lessons[latest:] + lessons if lesson.waiting), None)


def lesson_progress(folder: Path, installed: Path) -> LessonProgress:
    """The progress in the student's `folder` of one lesson, whose original is in `installed`."""
    notices = []
    # The student's own notebook comes first, since it may be older than the installed one.
    lesson = outline(folder)
    if lesson is None and (folder / f"{folder.name}.ipynb").exists():
        notices.append(f"the notebook can't be read. `ddplab fresh {folder.name}` gets a new one.")
    elif lesson is None:
        notices.append("the notebook is missing. `ddplab start` adds it.")
    if lesson is None or not graded_tasks(lesson):
        lesson = outline(installed) or lesson or Outline(folder.name, folder.name)

    kept = progress_file.read(folder)
    tried = kept.sections.get("questions", {})
    graded = graded_tasks(lesson)
    try:
        practice = _practice(folder, lesson)
    except (ValueError, OSError) as error:
        practice = []
        notices.append(str(error))
    solved = [task for task in practice if _field(tried, task, "solved") is True]

    def count(kind: TaskKind) -> Count:
        done = [is_done(task, kept) for task in graded if task.kind == kind]
        return Count(sum(done), len(done))

    waiting = [task for task in graded if not is_done(task, kept)]
    waiting += [t for t in practice if t not in solved and not _field(tried, t, "attempts")]
    return LessonProgress(
        lesson,
        count("exercise"),
        count("question"),
        Count(len(solved), len(practice)),
        tuple(waiting),
        os.path.getmtime(folder / progress_file.FILE_NAME) if kept.sections else 0,
        tuple(filter(None, [*notices, kept.notice])),
    )


def graded_tasks(lesson: Outline) -> list[Task]:
    return [task for task in lesson.tasks if task.kind != "practice question"]


def is_done(task: Task, kept: progress_file.StoredProgress) -> bool:
    """Whether an exercise passed its latest check, or a graded question's answer was accepted."""
    field = "passed" if task.kind == "exercise" else "answered"
    return _field(kept.sections.get("exercises", {}), task, field) is True


def _practice(folder: Path, lesson: Outline) -> list[Task]:
    if not (folder / "questions.toml").exists():
        return []
    from ddplab.quiz import question_ids

    shown = {task.id: task for task in lesson.tasks if task.kind == "practice question"}
    return [shown.get(id, Task("practice question", id)) for id in question_ids(folder)]


def _field(entries: dict[str, Any], task: Task, field: str) -> Any:
    entry = entries.get(task.id)
    return entry.get(field) if isinstance(entry, dict) else None
