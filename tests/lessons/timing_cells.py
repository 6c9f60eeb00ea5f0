"""Running a master's timing cells, whose output nbval can't compare."""

import ast
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
from nbgrader.utils import is_grade

from tests.kernels import kernel_in
from tests.masters.lessons import code_cells, master

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


@dataclass
class TimingCell:
    """What one timing cell showed, and a way to read the lesson's variables."""

    lines: list[str]
    pictures: int
    evaluate: Callable[[str], Any]


def _code_to_run(lesson):
    """Each cell up to the last timing cell. Of another cell that launches, only its definitions."""
    cells = code_cells(master(lesson))
    last = max(n for n, cell in enumerate(cells) if "checked_by" in cell.metadata)
    for cell in cells[: last + 1]:
        if test := cell.metadata.get("checked_by"):
            yield test, cell.source
        elif "launch(" in cell.source or "ready(" in cell.source:
            kept = [node for node in ast.parse(cell.source).body if isinstance(node, _DEFINITIONS)]
            yield None, "\n".join(map(ast.unparse, kept))
        elif not is_grade(cell) and "practice(" not in cell.source:
            yield None, cell.source


def fixtures_for(lesson):
    """Two fixtures: all the timing cells, and the one whose `checked_by` is the running test."""

    @pytest.fixture(scope="module")
    def timing_cells(tmp_path_factory):
        with kernel_in(tmp_path_factory.mktemp("lesson")) as kernel:

            def evaluate(expression):
                reply = kernel.run(f"import json; print(json.dumps({expression}))")
                assert not reply.error
                return json.loads(reply.stream("stdout"))

            cells = {}
            for test, code in _code_to_run(lesson):
                reply = kernel.run(code)
                assert not reply.error
                outputs = reply.of("display_data", "execute_result")
                pictures = sum("image/png" in output["data"] for output in outputs)
                cells[test] = TimingCell(reply.stream("stdout").splitlines(), pictures, evaluate)
            yield cells

    @pytest.fixture
    def cell(timing_cells, request):
        return timing_cells[request.node.name]

    return timing_cells, cell
