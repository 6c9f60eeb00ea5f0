from functools import partial

import pytest

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.sample import generate
from ddpgrade.classroom.sample.generate import sample_class
from ddpgrade.classroom.sample.notebook_accidents import ACCIDENTS
from tests.classroom.rosters import released_course
from tests.classroom.tiny_course import LESSON, ddpgrade, exported, snapshot

POINTS = {"double": 5, "q_fruit": 1.5}


@pytest.fixture
def course(tmp_path, tmp_path_factory):
    return released_course(tmp_path, tmp_path_factory)


def test_the_seed_decides_the_class(course, tmp_path, monkeypatch):
    # Nothing is graded here, and nbgrader takes seconds to create each gradebook.
    monkeypatch.setattr(generate, "release", partial(generate.release, gradebook=False))
    classes = []
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        made = sample_class(Course.open(course), LESSON, tmp_path / name, students=34, seed=seed)
        classes.append(snapshot(tmp_path / name / "submitted"))
    assert classes[0] == classes[1] != classes[2]
    assert {one.accident for one in made} == {None, *ACCIDENTS}
    assert {one.kind for one in made} == {"right", "half right", "untouched", "accident"}


def test_each_earns_what_they_solved_and_the_real_class_is_untouched(course, tmp_path):
    with (course / "nbgrader_config.py").open("a") as config:
        config.write(f"c.CourseDirectory.db_url = {f'sqlite:///{course}/gradebook.db'!r}\n")
        config.write(f"c.CourseDirectory.submitted_directory = {str(course / 'submitted')!r}\n")
        config.write("c.AssignLatePenalties.plugin_class = 'late.Rule'\n")
    (course / "late.py").write_text("from nbgrader.plugins import LateSubmissionPlugin as Rule\n")
    before = snapshot(course)

    made = sample_class(Course.open(course), LESSON, tmp_path / "trial", students=4)
    ddpgrade(tmp_path / "trial", "grade", LESSON)

    assert exported(tmp_path / "trial") == {
        (one.student, LESSON): (f"{sum(POINTS[name] for name in one.solved):g}", "6.5", "graded")
        for one in made
    }
    assert snapshot(course) == before


@pytest.mark.parametrize("folder", [".", "gradebook.db", "submitted", "source/trial"])
def test_a_sample_goes_nowhere_near_real_records(course, folder):
    before = snapshot(course)
    assert ddpgrade(course, "sample", folder).exit_code == 1
    assert snapshot(course) == before
