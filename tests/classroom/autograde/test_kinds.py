"""Grading decides by a verdict's kind. Its words may change, and older records have no kind."""

import inspect
import json

import pytest

from ddpgrade.checking import questions
from ddpgrade.classroom.autograde import scoring
from ddpgrade.classroom.autograde.scoring import Verdict
from ddpgrade.classroom.gradebook.grading_record import KEY, GradingRecord, record_in
from ddpgrade.classroom.report.summary import summarize
from tests.classroom.mishaps import add, edit, results
from tests.classroom.tiny_course import CHECKED, LESSON, RIGHT, ddpgrade, hand_in, ready_course

REWORDED = {
    "not answered yet": "still blank",
    # A wrong answer now gets the very words that an unanswered one had.
    "{answer!r} is not the right answer": "not answered yet",
}


def reword(monkeypatch):
    """Have the grader judge questions with other messages."""
    source = inspect.getsource(questions)
    for old, new in REWORDED.items():
        assert old in source
        source = source.replace(old, new)
    exec(source, reworded := {})
    monkeypatch.setattr(scoring, "judge_answer", reworded["judge_answer"])


@pytest.mark.parametrize("reworded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rewording_changes_no_score_status_or_count(tmp_path, monkeypatch, reworded):
    if reworded:
        reword(monkeypatch)
    course = ready_course(tmp_path / "course", CHECKED)
    blank = {"double": RIGHT["double"]}
    hand_in(course, "blank", blank)
    edit(hand_in(course, "below", blank), add(RIGHT["q_fruit"]))
    hand_in(course, "wrong", blank | {"q_fruit": "q_fruit = 'pear'"})

    assert ddpgrade(course, "grade", LESSON).exit_code == 0

    found = results(course)
    assert {name: (r.status, r.score, r.exercises[1].kind) for name, r in found.items()} == {
        "blank": ("graded", 5, "unwritten"),
        "below": ("graded", 6.5, "passed"),
        "wrong": ("graded", 5, "wrong"),
    }
    assert (found["blank"].exercises[1].diagnosis == "still blank.") == reworded
    question = summarize(list(found.values())).exercises[1]
    assert (question.passed, question.failed, question.untouched) == (1, 2, 1)
    assert [diagnosis.students for diagnosis in question.diagnoses] == [1]


def in_notebook(fields):
    return json.loads(json.dumps({"metadata": {KEY: fields}}))


def test_a_record_of_version_1_gains_kinds_and_loses_nothing():
    verdicts = {
        "a": Verdict(2, "passed"),
        "b": Verdict(0, "unwritten", "not written yet.", "Replace it."),
        "c": Verdict(0, "unwritten", "not answered yet."),
        "d": Verdict(0.5, "partial", "it passes only in part."),
        "e": Verdict(0, "wrong", "it would hang on 2 ranks.", "rank 0 waits"),
    }
    old = {
        name: {"score": each.score, "headline": each.headline, "details": each.details}
        for name, each in verdicts.items()
    }
    fields = {"submission": "s", "tests": "t", "setting": "x", "notes": ["a note"]}
    record = record_in(in_notebook({"version": 1, **fields, "verdicts": old}))
    assert record == GradingRecord(**fields, verdicts=verdicts)
    assert record.stored()["version"] == 2
    assert record_in(in_notebook(record.stored())) == record


@pytest.mark.parametrize(
    "change",
    [{"version": 3}, {"notes": None}, {"verdicts": {"a": {"score": "all", "kind": "passed"}}}],
)
def test_a_later_or_damaged_record_counts_as_none(change):
    record = GradingRecord("s", "t", "x", [], {"a": Verdict(0, "wrong", "half a pair: \ud83d")})
    assert record_in(in_notebook(record.stored())) == record
    assert record_in(in_notebook(record.stored() | change)) is None
