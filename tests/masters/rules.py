"""What a master must look like. Each rule yields its complaints."""

import ast
import re
from collections.abc import Iterator

from nbformat import NotebookNode
from nbgrader.utils import is_grade, is_solution

from tests.masters.lessons import REGION, REPOSITORY, code_cells, grade_id, graded_by, points, tasks

LESSON_TESTS = REPOSITORY / "tests" / "lessons"
MACHINE_PATH = re.compile(
    r"(?<![\w.])/(home|Users|root|tmp|var|opt|usr|private)/|site-packages|\b[A-Z]:\\\w|ipykernel_\d"
)
ESCAPES_NBVAL = re.compile(r"nbval.skip|raises.exception|skip.execution", re.IGNORECASE)
IGNORED_BY_NBVAL = re.compile(r"ignore.output", re.IGNORECASE)


def every_cell_ran(notebook: NotebookNode) -> Iterator[str]:
    # nbval compares nothing in a cell without an execution count, and passes it.
    for position, cell in enumerate(code_cells(notebook), start=1):
        if cell.execution_count is None:
            yield f"{_name(cell)} never ran: run `make refresh`"
        elif cell.execution_count != position:
            yield f"{_name(cell)} ran out of order: run `make refresh`"


def nbval_sees_every_cell(notebook: NotebookNode) -> Iterator[str]:
    for cell in code_cells(notebook):
        if ESCAPES_NBVAL.search(_markers(cell)):
            yield f"{_name(cell)} is marked to be skipped, or allowed to fail"


def ignored_outputs_have_a_test(notebook: NotebookNode) -> Iterator[str]:
    """A cell whose output nbval ignores names a test of its own, in tests/lessons/."""
    named = [cell.metadata.get("checked_by") for cell in code_cells(notebook)]
    for cell, test in zip(code_cells(notebook), named, strict=True):
        if test is None:
            if IGNORED_BY_NBVAL.search(_markers(cell)):
                yield f'{_name(cell)} has its output ignored, so it needs checked_by="test_..."'
        elif test not in _lesson_tests():
            yield f"{_name(cell)} is checked by {test}, which is no test in tests/lessons/"
        elif named.count(test) > 1:
            yield f"{_name(cell)} shares {test} with another cell, and needs a test of its own"


def outputs_are_clean(notebook: NotebookNode) -> Iterator[str]:
    if "widgets" in notebook.metadata or "version" in notebook.metadata.get("language_info", {}):
        yield "the metadata holds widget state or a Python version: run `make refresh`"
    if notebook.metadata.kernelspec.name != "python3":
        yield "the kernel is not python3"
    for cell in code_cells(notebook):
        if "execution" in cell.metadata:
            yield f"{_name(cell)} holds timings: run `make refresh`"
        for output in cell.outputs:
            if output.output_type == "error" or output.get("name") == "stderr":
                yield f"{_name(cell)} shows an error or stderr"
            texts = [text for kind, text in output.get("data", {}).items() if "text/" in kind]
            if path := MACHINE_PATH.search("\n".join([output.get("text", ""), *texts])):
                yield f"{_name(cell)} shows a path of its author's machine: {path[0]}"


def answers_have_their_tests(notebook: NotebookNode) -> Iterator[str]:
    order = [grade_id(cell) for cell in notebook.cells if is_solution(cell) or is_grade(cell)]
    cells = (
        name for task, answer in tasks(notebook).items() for name in (answer, *graded_by(task))
    )
    expected = list(dict.fromkeys(cells))
    if order != expected or not order:
        yield f"the answers and tests should be {expected}, but are {order}"
    for name, worth in points(notebook).items():
        if worth <= 0:
            yield f"{name} is worth no points"


def cells_follow_the_pattern(notebook: NotebookNode) -> Iterator[str]:
    sources = {grade_id(cell): cell.source for cell in notebook.cells}
    for name, answer in tasks(notebook).items():
        if name.startswith("q_"):
            call = rf'check_answer\(\s*"{name}",\s*{name},\s*'
            imported = r"from ddpgrade import .*\bcheck_answer\b.*"
            patterns = {
                name: (rf"(?m)^{name} = None\b", rf"{name} = "),
                f"{name}_test": (rf"{imported}{call}among=", rf"{call}key="),
            }
            if not _assigns_literal(_split(sources[name])[1]):
                yield f"the solution of {name} must assign a literal"
        else:
            call = rf'from ddpgrade import .*\bcheck\b.*check\(\s*"{name}",\s*\w+'
            patterns = {
                answer: (r"(?m)^(def|class) ", r"\S"),
                f"{name}_visible": (rf"{call}\s*\)", r"\A\Z"),
                f"{name}_hidden": (r"\A(#[^\n]*\s*)+\Z", rf"{call},.*\bseed="),
            }
        for cell, pair in patterns.items():
            parts = zip(("public", "secret"), pair, _split(sources.get(cell, "")), strict=True)
            for part, pattern, text in parts:
                if not re.search(pattern, text, re.DOTALL):
                    yield f"the {part} part of {cell} should match {pattern}"


RULES = [
    every_cell_ran,
    nbval_sees_every_cell,
    ignored_outputs_have_a_test,
    outputs_are_clean,
    answers_have_their_tests,
    cells_follow_the_pattern,
]


def _lesson_tests() -> list[str]:
    sources = (file.read_text(encoding="utf-8") for file in LESSON_TESTS.glob("test_*.py"))
    return [name for source in sources for name in re.findall(r"(?m)^def (test_\w+)\(", source)]


def _split(source: str) -> tuple[str, str]:
    """What students see of a cell, and what they don't."""
    return REGION.sub("", source), "".join(body for _, body in REGION.findall(source))


def _assigns_literal(code: str) -> bool:
    try:
        (assignment,) = ast.parse(code).body
        return ast.literal_eval(assignment.value) is not None
    except (SyntaxError, ValueError, AttributeError):
        return False


def _markers(cell: NotebookNode) -> str:
    comments = re.findall(r"(?m)^\s*#+\s*([A-Z_]+)\s*$", cell.source)
    return " ".join([*cell.metadata.get("tags", []), *comments])


def _name(cell: NotebookNode) -> str:
    first_line = cell.source.partition("\n")[0]
    return f"cell {cell.id} ({first_line[:40]!r})"
