"""Rebuild a submitted notebook from the student's code and the lesson's own tests."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from nbgrader.utils import is_solution

from ddpgrade.classroom.autograde.notebook_run import CodeCell
from ddpgrade.classroom.autograde.parsing import defined_names, definitions_only, parse
from ddpgrade.classroom.autograde.reference import ReferenceNotebook, grade_id, is_test
from ddpgrade.classroom.autograde.submission import SubmittedCell
from ddpgrade.classroom.course import NotGraded

PART_OF = "ddpgrade_part_of"  # in the metadata of an answer's other cells
# These magics change no result, and would hide a failing line of the cell's from the grader.
_WRAPPER = re.compile(r"\A\s*(?=%%(time|capture)[ \t]*\n)")
# The line of Colab's set-up cell that installs ddplab. Here it could only fail, or replace ours.
_SET_UP = re.compile(r"(?m)^([ \t]*)(?=[%!]pip3? install )(?=.*(ddplab|--no-deps))(?!.*\\$)")


@dataclass(frozen=True)
class RecoveredNotebook:
    """A submission as it is run, with notes on what had to be mended."""

    notebook: NotebookNode
    code_cells: list[CodeCell]
    notes: list[str]
    worked_on: bool  # some answer differs from its starter
    has_lessons_text: bool  # it has half of the lesson's other cells, word for word


@dataclass(eq=False)
class _Cell:
    written: SubmittedCell
    origin: int | None  # the reference's cell that it is, or is a part of
    number: int | None = None  # in the submitted file


def recover(reference: ReferenceNotebook, written: Sequence[SubmittedCell]) -> RecoveredNotebook:
    lesson = reference.notebook.cells
    notes: list[str] = []
    cells = _identify(reference, written, notes)
    answered = set()
    for origin, model in enumerate(lesson):
        if is_solution(model):
            _mend_answer(cells, origin, model, notes)
            parts = [cell for cell in cells if cell.origin == origin]
            if any(not _same(part.written.source, model.source) for part in parts):
                answered.add(origin)
        elif grade_id(model):
            _mend_locked(cells, origin, model, reference, notes)
    _restore_and_order(cells, lesson, notes)
    notebook, code_cells = _build(reference, cells, answered)
    texts = {each.source.strip() for each in written}
    given = [reference.public(model.source) for model in lesson if not is_solution(model)]
    alike = 2 * sum(text.strip() in texts for text in given) >= len(given)
    return RecoveredNotebook(notebook, code_cells, notes, bool(answered), alike)


def _same(a: str, b: str) -> bool:
    return a.strip() == b.strip()


def _identify(
    reference: ReferenceNotebook, written: Sequence[SubmittedCell], notes: list[str]
) -> list[_Cell]:
    """Match cells to the lesson's: by nbgrader's id, Jupyter's, their text, or what they define."""
    lesson = reference.notebook.cells
    by_name = {name: index for index, model in enumerate(lesson) if (name := grade_id(model))}
    by_id = {model.id: index for index, model in enumerate(lesson) if "id" in model}
    cells = [
        _Cell(each, by_name.get(each.grade_id or "", by_id.get(each.id or "")), number)
        for number, each in enumerate(written, 1)
    ]
    named = {each.grade_id for each in written if each.grade_id}
    if named and not named & set(by_name):
        raise NotGraded(f"it is another lesson's notebook, with cells like {min(named)[:40]!r}")

    for origin, model in enumerate(lesson):
        if any(cell.origin == origin for cell in cells):
            continue
        free = [cell for cell in cells if cell.origin is None]
        found = [c for c in free if _same(c.written.source, reference.public(model.source))][:1]
        if is_solution(model) and (names := defined_names(model.source)):
            found += [c for c in free if names & defined_names(c.written.source)]
        for cell in found:
            cell.origin = origin

    answers = {index for index, model in enumerate(lesson) if is_solution(model)}
    present = [cell for cell in cells if cell.origin in answers]
    if answers and not present:
        raise NotGraded("it has none of this lesson's answer cells")
    if any(not cell.written.grade_id for cell in present):
        notes.append("answers had lost nbgrader's metadata, and were found by id or by content")
    return cells


def _mend_answer(cells: list[_Cell], origin: int, model: NotebookNode, notes: list[str]) -> None:
    """Make an answer that was copied, split or turned into Markdown runnable again."""
    parts = [cell for cell in cells if cell.origin == origin]
    if len(parts) > 1:
        notes.append(f"the answer {grade_id(model)} was in {len(parts)} cells")
    # A copy of the starter, kept below the answer, would replace it.
    changed = [part for part in parts if not _same(part.written.source, model.source)]
    kept = changed or parts[:1]
    cells[:] = [cell for cell in cells if cell.origin != origin or cell in kept]

    if kept and all(part.written.kind != model.cell_type for part in kept):
        notes.append(f"the answer {grade_id(model)} was no longer a {model.cell_type} cell")
        for part in kept:
            part.written = replace(part.written, kind=model.cell_type)
    above = None
    for part in kept:
        if part.written.kind != model.cell_type:
            part.origin = None
        elif above and (part.written.kind != "code" or _continues(above.written, part.written)):
            joined = f"{above.written.source}\n{part.written.source}"
            above.written = replace(above.written, source=joined)
            cells.remove(part)
        else:
            above = part


def _continues(above: SubmittedCell, below: SubmittedCell) -> bool:
    """Whether a cell was split in the middle of a statement."""
    lines = [line for line in below.source.split("\n") if line.strip()[:1] not in ("", "#")]
    if lines and lines[0][0] in " \t":
        return True
    broken = parse(above.source) is None or parse(below.source) is None
    return broken and parse(f"{above.source}\n{below.source}") is not None


def _mend_locked(
    cells: list[_Cell],
    origin: int,
    model: NotebookNode,
    reference: ReferenceNotebook,
    notes: list[str],
) -> None:
    """Restore a test or read-only cell, once. What the student defined in a copy is kept."""
    copies = [cell for cell in cells if cell.origin == origin]
    if len(copies) > 1:
        notes.append(f"{grade_id(model)} was in {len(copies)} cells")
    for cell in copies:
        source = cell.written.source
        if defined_names(source) - defined_names(reference.public(model.source)):
            own = _Cell(SubmittedCell("code", definitions_only(source)), None, cell.number)
            cells.insert(cells.index(cell), own)
        cell.written = SubmittedCell(model.cell_type, model.source)
        if cell is not copies[-1]:
            cells.remove(cell)


def _restore_and_order(cells: list[_Cell], lesson: list[NotebookNode], notes: list[str]) -> None:
    """Bring back deleted cells, and put each test below its answer."""

    def places(origin: int | None) -> list[int]:
        found = (index for index, cell in enumerate(cells) if cell.origin == origin)
        return [-1] if origin is None else list(found)

    previous = graded = None  # the last cell seen, and the last answer or test
    deleted = []
    for origin, model in enumerate(lesson):
        name = grade_id(model)
        if model.cell_type != "code" and not name:
            continue
        if not places(origin):
            deleted.append(name)
            cells.insert(
                places(previous)[-1] + 1,
                _Cell(SubmittedCell(model.cell_type, model.source), origin),
            )
        if is_test(model) and places(origin)[0] < places(graded)[0]:
            notes.append(f"the test {name} was moved back below its answer")
            cell = cells.pop(places(origin)[0])
            cells.insert(places(graded)[-1] + 1, cell)
        previous = origin
        if is_test(model) or is_solution(model):
            graded = origin
    if names := [name for name in deleted if name]:
        notes.append(f"missing, and restored as released: {', '.join(names)}")
    if count := deleted.count(None):
        notes.append(f"{count} of the lesson's other code cells had to be restored")


def _build(
    reference: ReferenceNotebook, cells: list[_Cell], answered: set[int]
) -> tuple[NotebookNode, list[CodeCell]]:
    lesson = reference.notebook.cells
    answers = frozenset[str]().union(*(defined_names(lesson[each].source) for each in answered))
    last = {cell.origin: cell for cell in cells}
    built, code_cells = [], []
    for position, cell in enumerate(cells):
        model = None if cell.origin is None else lesson[cell.origin]
        kind, source = cell.written.kind, cell.written.source
        unchanged = model is not None and _same(source, model.source)
        if model is not None and unchanged:
            kind = model.cell_type
        elif kind != "code":
            # Formgrader renders this in the instructor's browser.
            source = source.replace("<", "&lt;")
        else:
            source = _SET_UP.sub(r"\1pass  # ", _WRAPPER.sub("# ", source))
        new = (new_code_cell if kind == "code" else new_markdown_cell)(source, id=f"c{position}")
        built.append(new)

        label = f"cell {cell.number} of the notebook" if cell.number else "a restored cell"
        code_cell = CodeCell(new, label, unchanged=unchanged, answers=answers)
        if model is not None and (name := grade_id(model)):
            own = last[cell.origin] is cell
            new.metadata.update(copy.deepcopy(model.metadata) if own else {PART_OF: name})
            if is_test(model):
                points = model.metadata.nbgrader.points
                code_cell = CodeCell(
                    new, f"the test {name}", points=points, hidden=reference.secret(source)
                )
            elif is_solution(model):
                code_cell = CodeCell(new, f"the answer {name}")
        if kind == "code":
            code_cells.append(code_cell)
    return new_notebook(
        cells=built, metadata=copy.deepcopy(reference.notebook.metadata)
    ), code_cells
