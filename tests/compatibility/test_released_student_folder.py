"""A student's folder from the release opens whole: progress, questions and what was copied."""

import re
import shutil

import pytest

from ddplab.quiz import practice
from tests.compatibility.released import FIRST, load, progress, run

EXPECTED = load("expected.json")


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files / "student", tmp_path / "student")


def test_progress_is_the_same(folder):
    assert progress(folder) == EXPECTED["student"]["progress"]


def test_practice_questions_keep_their_attempts_and_their_runs(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder / FIRST)
    practice("two_machines")
    assert "2 of 3 attempts left" in capsys.readouterr().out

    practice("what_ddp_is_for")
    shown = capsys.readouterr().out
    assert "Solved on attempt 2 of 3" in shown
    (demo,) = EXPECTED["student"]["demos"]
    assert all(line in shown for line in demo.splitlines())


def test_saving_more_progress_loses_none(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder / FIRST)
    practice("two_machines", start_over=True)
    assert "3 of 3 attempts left" in capsys.readouterr().out
    assert progress(folder) == EXPECTED["student"]["progress"]


def test_start_tells_the_students_edits_from_an_upgrade(folder):
    notebooks = {path: path.read_bytes() for path in folder.rglob("*.ipynb")}
    # The second run reads the record that the first one wrote.
    for _ in range(2):
        output = run(folder, "ddplab", "start", folder, "--no-lab")
        assert re.findall(r"Kept (\w+): .*has your edits", output) == [FIRST]
        assert "by your edits or by an upgrade" not in output  # as it says without a record
    assert {path: path.read_bytes() for path in notebooks} == notebooks


@pytest.mark.parametrize("lesson", EXPECTED["questions"])
def test_every_practice_question_loads(files, monkeypatch, capsys, lesson):
    monkeypatch.chdir(files / "notebooks" / lesson)
    for question in EXPECTED["questions"][lesson]:
        practice(question)
        assert f'practice("{question}"' in capsys.readouterr().out
