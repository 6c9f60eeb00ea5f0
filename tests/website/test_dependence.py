"""Which outputs are withheld, since a solution may affect them."""

import shutil

import nbformat
import pytest

from tests.kernels import run_all
from tests.masters.lessons import REPOSITORY, code_cells, master
from tests.website.small_course import answer, code
from tools.website.dependence import dependent_cells


@pytest.mark.parametrize(
    ("cells", "depends"),
    [
        (["print(mean())"], True),
        (["ok = ready(mean=mean)", "if ok:\n    print(1)"], True),
        (["def job():\n    return mean()", "launch(job)"], True),
        (["print(earlier())"], True),
        (["print(Earlier().go())"], True),
        (["table['a'] = mean()", "print(table)"], True),
        (["if mean():\n    table['a'].append(1)", "print(table)"], True),
        (["x = mean()", "if False:\n    x = 1", "print(x)"], True),
        (["x = mean()", "for i in []:\n    x = 1", "print(x)"], True),
        (["x = mean()", "for i in [1]:\n    print(x)\n    x = 1"], True),
        (["for i in [1]:\n    if mean():\n        break"], True),
        (["%%ranks 2\nprint(mean())"], True),
        (["%%ranks 2\nprint(1)"], False),
        (["run = mean()", "run = launch(len)\nprint(run)"], False),
        (["i = x = mean()", "for i in [1]:\n    x = i\n    print(x)"], False),
        (["torch.save(mean(), 'f')", "print(torch.ones(1))"], False),
    ],
)
def test_a_solution_is_followed_through_names(cells, depends):
    before = (
        "import torch\ntable = {}\ndef earlier():\n    return mean()\n"
        "class Earlier:\n    def go(self):\n        return earlier()"
    )
    notebook = [code(before), answer("def mean():\n    return 1"), *map(code, cells)]
    found = dependent_cells(notebook)
    assert notebook[0].id not in found
    assert (notebook[-1].id in found) == depends


def printed(cell):
    return "".join(output.get("text") or output.data["text/plain"] for output in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["09_build_ddp", "11_sharding"])
def test_what_is_kept_is_what_a_student_sees_with_nothing_solved(lesson, tmp_path):
    folder = shutil.copytree(REPOSITORY / "notebooks" / lesson, tmp_path / lesson)
    unsolved = nbformat.read(folder / f"{lesson}.ipynb", 4)
    run_all(unsolved, folder)
    seen = {cell.id: cell for cell in code_cells(unsolved)}
    solved = master(lesson)
    withheld = dependent_cells(solved.cells)

    steady = [cell for cell in code_cells(solved) if not cell.metadata.get("tags")]
    kept = [cell for cell in steady if cell.id not in withheld]
    assert len(kept) > 10
    assert [printed(seen[cell.id]) for cell in kept] == list(map(printed, kept))
