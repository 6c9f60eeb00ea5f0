"""Run a notebook's cells in its kernel. An accident in one cell costs no other its points."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

from ddpgrade.classroom.autograde.check_calls import split
from ddpgrade.classroom.autograde.failing_lines import MOST_FAILING_LINES, Rest, rest_of_cell
from ddpgrade.classroom.autograde.kernel_client import KernelClient
from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.parsing import definitions_only
from ddpgrade.classroom.autograde.sandboxed_process import KernelLost
from ddpgrade.classroom.autograde.scoring import error_in
from ddpgrade.classroom.autograde.stalls import MACHINE_ERRORS, Doubt, StallWatch

_FULL_CELLS = 40  # a notebook keeps as much output as this many cells may


@dataclass
class CodeCell:
    """A code cell to be run. Its `node` receives the outputs."""

    node: NotebookNode
    label: str  # how a note names it
    unchanged: bool = False  # the lesson's own as it was released, and neither answer nor test
    points: float | None = None  # only a test has them
    hidden: str = ""  # the part of a test that students don't get
    answers: frozenset[str] = frozenset()  # names that other cells answer, see `rest_of_cell`


@dataclass(frozen=True)
class TestRun:
    """The kernel's reply to a test cell, and what the cell printed."""

    reply: dict[str, Any]
    outputs: list[NotebookNode]


class NotebookRun:
    """One run of a notebook. It starts over in a new kernel whenever a cell ends the last.

    The dictionaries go by a cell's index.
    """

    def __init__(
        self,
        cells: Sequence[CodeCell],
        closing: int,
        skipped: frozenset[int],
        cell_seconds: float | None,
        output_kb: int,
    ) -> None:
        self.cells, self.closing, self.skipped = cells, closing, skipped
        self.timeout, self.cell_room = cell_seconds or math.inf, output_kb * 1024
        self.watch = StallWatch()
        self.instead: dict[int, str] = {}  # the code for cells that have hung or crashed
        self.tests: dict[int, list[TestRun]] = {}  # in its place, and after the last answer
        self.stopped: dict[int, str] = {}  # how a test hung, crashed or passed a limit
        self.errors: dict[int, str] = {}  # the type of the exception that a cell ended in
        self.doubts: dict[int, Doubt] = {}
        self.notes: dict[int, str] = {}
        self.room = 0  # for output, in characters

    def attempt(self, kernel: KernelClient) -> bool:
        """Whether the kernel lasted to the end."""
        self.errors.clear()
        self.tests.clear()
        self.room = self.cell_room * _FULL_CELLS
        return (
            self._run_all(kernel, range(self.closing))
            and self._repeat_early_tests(kernel)
            and self._run_all(kernel, range(self.closing, len(self.cells)))
        )

    def give_up(self, index: int, how: str, doubt: Doubt) -> None:
        """Note that a cell had to be stopped, and keep it from running again as it is."""
        cell = self.cells[index]
        cell.node.outputs.append(error_output(f"This cell {how}."))
        self.notes[index] = f"{cell.label} {how}"
        self._doubt(index, doubt)
        if cell.points is not None:
            self.stopped[index] = how
            self.instead[index] = ""
        elif index in self.instead:
            self.notes[index] += ", and was left out"
            self.instead[index] = ""
        else:
            self.notes[index] += ", so only its definitions were run"
            self.instead[index] = definitions_only(cell.node.source)

    def _repeat_early_tests(self, kernel: KernelClient) -> bool:
        """Students run cells in any order, so a test's answer or helper may stand below it.

        Only the judge will know whether an answer needs that, so each is handed in again.
        """
        undefined = {index for index, error in self.errors.items() if error == "NameError"}
        tests = [
            index
            for index, (first,) in self.tests.items()
            if index in undefined or first.reply.get("handed_in")
        ]
        return not tests or self._run_all(kernel, [*sorted(undefined - set(tests)), *tests])

    def _run_all(self, kernel: KernelClient, indices: Iterable[int]) -> bool:
        return all(self._run(kernel, index) for index in indices if index not in self.skipped)

    def _run(self, kernel: KernelClient, index: int, rests: Sequence[Rest] = ()) -> bool:
        """Whether the kernel is still there afterwards. With `rests`, it goes on with the last."""
        cell = self.cells[index]
        code = rests[-1].code if rests else self.instead.get(index, cell.node.source)
        if not rests:
            self.errors.pop(index, None)
        if not code.strip() and (cell.points is None or index in self.instead):
            return True
        room = min(self.cell_room, self.room)
        outputs, request = Outputs(room), dict[str, Any](label=cell.label)
        if cell.points is not None:
            code, request["test"] = split(code).kernel_code, True
        self.watch.restart()
        try:
            reply = kernel.run(code, self.timeout, outputs, secret=bool(cell.hidden), **request)
        except KernelLost as lost:
            self.give_up(index, str(lost), self.watch.doubt_on_loss(kernel.process))
            return False
        self.room -= room - outputs.room
        count = reply.get("execution_count")
        cell.node.outputs = (cell.node.outputs if rests else []) + outputs.kept
        cell.node.execution_count = count if type(count) is int and count >= 0 else None

        if reply["timed_out"]:
            tried = index in self.instead
            how = f"was interrupted after {self.timeout:g} s"
            self.give_up(index, how, self.watch.doubt(timed_out=True))
            return tried or self._run(kernel, index)  # for what it defines below the hang
        if reply.get("exit"):
            self.notes[index] = f"{cell.label} calls exit(), which was ignored"
        elif outputs.cut:
            self.notes.setdefault(index, f"the output of {cell.label} was cut short")
        if reply.get("status") != "ok":
            error = self.errors.setdefault(index, error_in(reply))
            self._doubt(index, self.watch.doubt(timed_out=False))
            if error in MACHINE_ERRORS:
                self._doubt(index, Doubt.COULD_BE_CHANCE)
            own = cell.points is None and not cell.unchanged and len(rests) < MOST_FAILING_LINES
            if own and (rest := rest_of_cell(code, reply, cell.answers)):
                rests = [*rests, rest]
                failed = f"line {rests[0].line} of {cell.label} raises {error[:40]}"
                self.notes[index] = f"{failed}, and the lines that work were run"
                return self._run(kernel, index, rests)
        if cell.points is not None:
            self.tests.setdefault(index, []).append(TestRun(reply, outputs.kept))
        return True

    def _doubt(self, index: int, doubt: Doubt) -> None:
        if doubt > self.doubts.get(index, Doubt.NONE):
            self.doubts[index] = doubt


def error_output(text: str, name: str = "NotPassed") -> NotebookNode:
    return new_output("error", ename=name, evalue=text, traceback=text.splitlines())
