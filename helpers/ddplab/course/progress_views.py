"""Progress as a student sees it: a table, a map of the course, and links to what is next."""

import html
import itertools
import os
from pathlib import Path
from urllib.parse import quote

from ddplab.analysis.words import text_table
from ddplab.course import find_course, progress_file
from ddplab.course.outline import Outline, Task, lesson_names, outline
from ddplab.course.progress import (
    LessonProgress,
    course_progress,
    graded_tasks,
    is_done,
    upcoming,
)
from ddplab.display import show
from ddplab.display.markup import NO_MATH, escape, link, prose
from ddplab.display.views import note_html

_HEADINGS = ("Lesson", "Exercises passed", "Questions answered", "Practice solved")
_FINISHED = "Every exercise has passed, and every question has an answer."
_BUTTON = (
    "display:inline-block;margin-right:12px;padding:6px 22px;border-radius:6px;"
    "background:#1565c0;color:#fff;font-weight:bold;font-size:15px;text-decoration:none"
)


def progress(folder: str | os.PathLike[str] | None = None) -> None:
    """Show the exercises passed, the questions answered and what is next. Runs nothing."""
    course = find_course(folder)
    show(*progress_forms(course, Path(os.path.relpath(course)).as_posix()))


def progress_forms(course: Path, way_there: str) -> tuple[str, str]:
    """Progress as text, and as HTML whose links start with `way_there`."""
    lessons = course_progress(course)
    notes = [f"{each.outline.name}: {notice}" for each in lessons for notice in each.notices]
    page = _continue_html(lessons, way_there) + _map_html(lessons, way_there)
    page += "".join(note_html(note, "caution") for note in notes)
    text = "\n".join([_text(lessons), *notes])
    return (
        text,
        f'<div class="ddplab-map {NO_MATH}" style="max-width:62em;padding-left:6px">{page}</div>',
    )


def next_link(folder: Path, after: str) -> str:
    """A link to what follows a task that is done: in the lesson in `folder`, or the next lesson."""
    if not (lesson := outline(folder)):
        return ""
    tasks, kept = graded_tasks(lesson), progress_file.read(folder)
    below = list(itertools.dropwhile(lambda task: task.id != after, tasks))
    if task := next((task for task in below + tasks if not is_done(task, kept)), None):
        return f"Next: {link(_url('..', lesson, task), str(task))}"
    later = (folder.parent / name for name in lesson_names(folder.parent) if name > folder.name)
    following = next(filter(None, map(outline, later)), None)
    done = "That was this lesson's last task."
    return f"{done} Next: {link(_url('..', following), following.title)}" if following else done


def _url(course: str, lesson: Outline, task: Task | None = None) -> str:
    place = f"#cell-id={quote(task.cell)}" if task and task.cell else ""
    return quote(f"{course}/{lesson.notebook}") + place


def _text(lessons: list[LessonProgress]) -> str:
    rows = [_HEADINGS, *((each.outline.name, *map(str, each.counts)) for each in lessons)]
    at = upcoming(lessons)
    last_line = f"Next: {at.waiting[0]} in {at.outline.notebook}" if at else _FINISHED
    return f"{text_table(rows)}\n\n{last_line}"


def _continue_html(lessons: list[LessonProgress], course: str) -> str:
    if not (at := upcoming(lessons)):
        return note_html(_FINISHED, "pass")
    task = at.waiting[0] if at.changed else None  # a new lesson is read from its top
    verb = "Continue" if any(lesson.changed for lesson in lessons) else "Start"
    words = f"<b>{escape(at.outline.title)}</b>" + (f", at {prose(str(task))}" if task else "")
    target = html.escape(_url(course, at.outline, task))
    return f'<div style="margin:8px 0"><a href="{target}" style="{_BUTTON}">{verb}</a>{words}</div>'


def _map_html(lessons: list[LessonProgress], course: str) -> str:
    page = []
    for part, members in itertools.groupby(lessons, lambda lesson: lesson.outline.part):
        page.append(f'<div style="margin:18px 0 4px;font-size:17px"><b>{part}</b></div>')
        page += [_lesson_html(lesson, course) for lesson in members]
    return "".join(page)


def _lesson_html(lesson: LessonProgress, course: str) -> str:
    done, total = (
        sum(numbers) for numbers in zip(*((c.done, c.total) for c in lesson.counts), strict=True)
    )
    detail = ", ".join(f"{h}: {c}" for h, c in zip(_HEADINGS[1:], lesson.counts, strict=True))
    filled = f"width:{round(100 * done / max(total, 1))}%;height:8px;background:rgb(46,160,67)"
    return (
        '<div style="display:flex;padding:6px 0;line-height:1.4;'
        'border-top:1px solid rgba(128,128,128,0.3)"><div style="flex:1;padding-right:16px">'
        f"<b>{link(_url(course, lesson.outline), lesson.outline.title)}</b>"
        f'<div style="font-size:13px">{prose(lesson.outline.summary)}</div></div>'
        f'<div title="{detail}" style="width:110px;font-size:12px">'
        '<div style="margin:6px 0 3px;background:rgba(128,128,128,0.25)">'
        f'<div class="ddplab-done" style="{filled}"></div></div>'
        f"{done} of {total} done{' ✓' * (0 < done == total)}</div></div>"
    )
