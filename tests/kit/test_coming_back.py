"""Checks in a kernel that lacks the answer, or holds an old one, and with the masters at hand."""

import os
import shutil

import nbformat
import pytest

from ddpgrade.checking import masters
from ddplab.course import lessons_folder
from ddplab.course.outline import outline
from ddplab.course.progress import graded_tasks
from tests.kernels import kernel_in
from tests.masters.lessons import LESSONS, answers, master

FIRST = LESSONS[0]
RIGHT = answers(master(FIRST))["global_mean"]
CHECK = 'from ddpgrade import check\n\ncheck("global_mean", global_mean)'
SAVED = [
    "import torch\nimport torch.distributed as dist\nSIZE, mine = 1, 'saved'\nprint('a launch')",
    "SIZE = SIZE + 1\nclass Base:\n    def total(self, t): dist.all_reduce(t); return t",
    "this cell does not compile",
    "class Adder(Base):\n    pass\nAdder.kind = torch.float64",
    "def global_mean(values):\n    total, count = totals(values)\n    return float(total / count)",
    "def totals(v):\n    pair = torch.tensor([v.sum(), len(v)], dtype=Adder.kind)\n"
    "    return Adder().total(pair)[:SIZE]",
    CHECK,
    "def totals(v):\n    raise ValueError('below the check')",
]


@pytest.mark.lessons
def test_a_check_takes_just_what_it_needs_from_the_saved_notebook(tmp_path):
    folder = tmp_path / "scratch"
    folder.mkdir()
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, SAVED)))
    nbformat.write(notebook, folder / "scratch.ipynb")
    with kernel_in(folder) as kernel:
        kernel.run("mine = 'live'")
        reply = kernel.run(CHECK, watched=True)
        assert reply.error == "" and "a launch" not in reply.text
        assert "`global_mean` and `totals` yet" in reply.text and "passed on" in reply.text
        assert kernel.run("print(mine, SIZE)").text == "live 2\n"
        assert "last saved" not in kernel.run(CHECK, watched=True).text

        # The student has run their answer, and not the imports.
        kernel.run("del dist, torch")
        assert kernel.run(CHECK, watched=True).text == "global_mean: passed on 2 and 3 ranks.\n"
        kernel.run("del global_mean")
        assert "NameError" in kernel.run(CHECK).error  # nobody restores for a batch runner


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_every_check_of_a_solved_lesson_passes_in_an_empty_kernel(lesson, tmp_path):
    folder = shutil.copytree(lessons_folder() / lesson, tmp_path / lesson)
    notebook, solved = nbformat.read(folder / f"{lesson}.ipynb", 4), answers(master(lesson))
    for cell in notebook.cells:
        cell.source = solved.get(cell.id, cell.source)
    nbformat.write(notebook, folder / f"{lesson}.ipynb")
    checks = [cell for cell in notebook.cells if cell.id.endswith(("_visible", "_test"))]
    assert checks
    with kernel_in(folder) as kernel:
        for cell in checks:
            reply = kernel.run(cell.source, watched=True)
            assert reply.error == "", reply.text
            assert ("is right" if cell.id.startswith("q_") else "passed on") in reply.text
            kernel.run("%reset -f")


@pytest.mark.parametrize(
    ("later", "is_old"),
    [
        (RIGHT.replace("def global_mean", "df global_mean"), True),
        (f"import no_such_module\n{RIGHT}", True),
        ("def as_float(x):\nreturn x", True),
        ("global_mean(torch.ones(3)", False),
        ('TEXT = """\ndef global_mean(values): pass\n"""', False),
        (f"{RIGHT}\n1 / 0", False),
        (f"%%capture\n{RIGHT}", False),
    ],
    ids=["typo", "fails above", "helper", "a call", "in a string", "fails below", "captured"],
)
def test_a_definition_is_old_only_if_a_later_cell_failed_to_replace_it(kernel, later, is_old):
    kernel.run("def as_float(x): return float(x)")
    kernel.run(RIGHT.replace("return ", "return as_float(0) + "))
    kernel.run(later)
    reply = kernel.run("print(ready(global_mean=global_mean))\n" + CHECK, watched=True)
    assert ("old definition" in reply.error, "False" in reply.text) == (is_old, is_old), reply.text


def test_keys_and_solutions_are_only_for_a_person_with_the_masters(kernel):
    wrong, ask = "check_answer('q_local_rank', 2, among=int)", "solution('global_mean')"
    assert "not the right answer" in kernel.run(wrong, watched=True).error
    assert "dist.all_reduce(totals)" in kernel.run(ask, watched=True).text

    patch = "from unittest.mock import patch\nimport pathlib\nwith {}: {}; {}"
    for setting, watched in [
        ("patch.dict(os.environ)", False),
        ("patch.dict(os.environ, NBGRADER_EXECUTION='validate')", True),
        ("patch('ddpgrade.checking.masters.MASTERS', pathlib.Path('none/source'))", True),
    ]:
        reply = kernel.run(patch.format(setting, wrong, ask), watched)
        assert "marked at grading" in reply.text and "all_reduce" not in reply.text


@pytest.mark.parametrize("lesson", LESSONS)
def test_every_task_has_its_worked_solution(lesson, tmp_path, monkeypatch):
    folder = shutil.copytree(lessons_folder() / lesson, tmp_path / lesson)
    monkeypatch.setattr(masters, "students_folder", lambda: folder)
    tasks = graded_tasks(outline(folder))
    assert tasks
    for task in tasks:
        worked = masters.worked_solution(task.id)
        assert worked.explanation.endswith((".", ".)", '."')) and "###" not in worked.code
        compile(worked.code, task.id, "exec")
        assert worked.is_shared == task.id.startswith("main_")
        assert (masters.key_of(task.id) is not None) == (task.kind == "question")


def test_a_question_that_an_instructor_has_changed_is_not_marked_by_the_clones_key(
    tmp_path, monkeypatch
):
    folder = shutil.copytree(lessons_folder() / FIRST, tmp_path / FIRST)
    monkeypatch.setattr(masters, "students_folder", lambda: folder)
    path = folder / f"{FIRST}.ipynb"
    path.write_text(path.read_text().replace("> 9?", "> 10?").replace("2 points", "5 points"))
    assert (masters.key_of("q_local_rank"), masters.key_of("q_swapped_order")) == (None, "d")


def test_a_clone_that_is_another_users_is_not_at_hand(tmp_path, monkeypatch):
    folder = shutil.copytree(lessons_folder() / FIRST, tmp_path / FIRST)
    monkeypatch.setattr(masters, "students_folder", lambda: folder)
    assert masters.worked_solution("global_mean")
    if os.getuid() == 0:
        os.chown(folder, 1, -1)
    else:  # only root can give a folder away, so take one that is root's
        shutil.rmtree(folder)
        folder.symlink_to("/")
    assert masters.worked_solution("global_mean") is None
