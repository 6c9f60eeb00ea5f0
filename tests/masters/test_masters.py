"""The committed lessons, read and not run."""

from pathlib import Path

import nbformat
import pytest

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.release.generate import student_files
from tests.classroom.tiny_course import snapshot
from tests.masters.lessons import (
    LESSONS,
    REPOSITORY,
    code_cells,
    grade_id,
    leaked,
    master,
    readable,
)
from tests.masters.rules import RULES

IDS = Path(__file__).parent / "ids"


def released(lesson):
    files = snapshot(REPOSITORY / "notebooks" / lesson)
    litter = {".ipynb_checkpoints", "__pycache__"}
    return {path: content for path, content in files.items() if not litter & set(path.parts)}


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_master_keeps_the_rules(lesson):
    assert [complaint for rule in RULES for complaint in rule(master(lesson))] == []


def test_no_lesson_is_renamed_or_left_behind():
    assert LESSONS
    assert {file.stem for file in IDS.glob("*.txt")} <= set(LESSONS), "lesson names are permanent"
    assert sorted(path.name for path in REPOSITORY.glob("notebooks/[!.]*")) == LESSONS


@pytest.mark.parametrize("lesson", LESSONS)
def test_grade_ids_are_permanent(lesson):
    """Gradebooks and students' copies know a cell by its id, so a renamed one loses its points."""
    ids = [name for cell in master(lesson).cells if (name := grade_id(cell))]
    file = IDS / f"{lesson}.txt"
    frozen = file.read_text().split() if file.exists() else []

    gone, new = sorted(set(frozen) - set(ids)), [name for name in ids if name not in frozen]
    assert not gone, f"released ids are permanent, and these are gone: {gone}"
    assert not new, f"add these lines to {file.relative_to(REPOSITORY)}:\n" + "\n".join(new)


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_student_version_is_current(lesson):
    fresh, committed = student_files(Course.open(REPOSITORY), lesson), released(lesson)
    stale = [str(name) for name in fresh | committed if fresh.get(name) != committed.get(name)]
    assert not stale, f"run `make refresh LESSON={lesson}`"


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_student_version_leaks_nothing(lesson):
    for name, content in released(lesson).items():
        text = readable(name.name, content)
        assert "BEGIN SOLUTION" not in text and "BEGIN HIDDEN" not in text
        assert leaked(master(lesson), text) == [], f"{name} gives these away"

    notebook = nbformat.read(REPOSITORY / "notebooks" / lesson / f"{lesson}.ipynb", 4)
    assert not [cell.id for cell in code_cells(notebook) if cell.outputs]
