import contextlib
import io

import pytest

from ddpgrade.classroom.autograde import autograder
from ddpgrade.classroom.autograde.scoring import Verdict


def run_in_this_process(cells, *_, **__):
    names, verdicts = {}, {}
    for cell in cells:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                exec(cell.node.source, names)
            verdict = Verdict(cell.points, "passed")
        except Exception as error:
            verdict = Verdict(0, "wrong", f"the test raises {type(error).__name__}.")
        if cell.points is not None:
            verdicts[cell.node.metadata.nbgrader.grade_id] = verdict
    return verdicts, []


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """Everything in these tests is real, except that a notebook's cells are run by `exec`."""
    monkeypatch.setattr(autograder, "execute", run_in_this_process)
