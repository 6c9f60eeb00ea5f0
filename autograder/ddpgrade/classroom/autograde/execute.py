"""Run a notebook's cells and score its tests. An accident in one cell costs no other its points."""

import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

from ddpgrade.classroom.autograde.demonstrations import plan
from ddpgrade.classroom.autograde.failing_lines import MOST_FAILING_LINES, Rest, rest_of_cell
from ddpgrade.classroom.autograde.kernel_client import KernelClient, connected
from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.parsing import definitions_only
from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddpgrade.classroom.autograde.sandboxed_process import KernelLost, SandboxedProcess
from ddpgrade.classroom.autograde.scoring import Verdict, error_in, expected_checks, score_test
from ddpgrade.classroom.course import NotGraded

_MOST_KERNELS = 5
_FULL_CELLS = 40  # a notebook keeps as much output as this many cells may
# How it would show if a cell that was left out had been needed after all.
_SOMETHING_MISSING = {
    *("NameError", "AttributeError", "KeyError"),
    *("FileNotFoundError", "ImportError", "ModuleNotFoundError"),
}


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
class RunSettings:
    """The limits and options under which notebooks are run."""

    sandbox: Sandbox
    cell_seconds: float | None
    private: Sequence[Path]  # what the sandbox must hide
    every_cell: bool = False
    stop: threading.Event = field(default_factory=threading.Event)


def execute(
    cells: Sequence[CodeCell], files: Mapping[Path, Path], settings: RunSettings
) -> tuple[dict[str, Verdict], list[str]]:
    """The verdicts by grade id, and notes on what had to be worked around.

    Demonstrations are left out where that is safe. If points are then lost and a cell missed a
    name, a file or a module, the result is thrown away and the notebook is run with every cell.
    """
    unchanged = {index for index, cell in enumerate(cells) if cell.unchanged}
    planned = plan([cell.node.source for cell in cells], unchanged)
    skipped = frozenset[int]() if settings.every_cell else planned.skippable
    run = _Execution(cells, settings, planned.closing, skipped)
    run.finish(files)
    if skipped and run.is_in_doubt():
        run = _Execution(cells, settings, planned.closing, frozenset())
        run.finish(files)
    verdicts = sorted(run.verdicts.items())
    by_id = {cells[index].node.metadata.nbgrader.grade_id: verdict for index, verdict in verdicts}
    return by_id, list(run.notes.values())


class _Execution:
    """One run of a notebook. It starts over in a new kernel whenever a cell ends the last."""

    def __init__(
        self,
        cells: Sequence[CodeCell],
        settings: RunSettings,
        closing: int,
        skipped: frozenset[int],
    ) -> None:
        self.cells, self.settings, self.closing = cells, settings, closing
        self.timeout = settings.cell_seconds or math.inf
        self.skipped = skipped
        self.instead: dict[int, str] = {}  # the code for cells that have hung or crashed
        self.verdicts: dict[int, Verdict] = {}
        self.errors: dict[int, str] = {}  # the type of the exception that a cell ended in
        self.notes: dict[int, str] = {}
        self.room = 0  # for output, in characters

    def finish(self, files: Mapping[Path, Path]) -> None:
        deadline = time.monotonic() + self.settings.sandbox.seconds
        for _ in range(_MOST_KERNELS):
            process = SandboxedProcess(self.settings.sandbox, deadline, self.settings.stop)
            with process.started(files, self.settings.private), connected(process) as kernel:
                process.seal()
                if self._attempt(kernel):
                    return
        raise NotGraded(f"it lost {_MOST_KERNELS} kernels: {'; '.join(self.notes.values())}")

    def is_in_doubt(self) -> bool:
        """Whether points were lost, and some cell failed because something was missing."""
        lost = any(verdict.kind != "passed" for verdict in self.verdicts.values())
        return lost and not _SOMETHING_MISSING.isdisjoint(self.errors.values())

    def _attempt(self, kernel: KernelClient) -> bool:
        """Whether the kernel lasted to the end."""
        self._load_checks(kernel)
        self.errors.clear()
        self.room = self.settings.sandbox.output_kb * 1024 * _FULL_CELLS
        return (
            self._run_all(kernel, range(self.closing))
            and self._retry_early_tests(kernel)
            and self._run_all(kernel, range(self.closing, len(self.cells)))
        )

    def _load_checks(self, kernel: KernelClient) -> None:
        tests = [cell.node.source for cell in self.cells if cell.points is not None]
        calls = [call for test in tests for call in expected_checks(test)]
        exercises = sorted({name for function, name in calls if function == "check" and name})
        try:
            reply = kernel.run("", math.inf, Outputs(0), prepare=exercises)
        except KernelLost as lost:
            raise NotGraded(f"loading the checks {lost}") from None
        if reply["status"] != "ok":
            raise NotGraded(f"the checks don't load: {reply['ename']}: {reply['evalue']}")

    def _retry_early_tests(self, kernel: KernelClient) -> bool:
        """Students run cells in any order, so a test's answer or helper may stand below it."""
        undefined = {index for index, error in self.errors.items() if error == "NameError"}
        tests = [
            index
            for index, verdict in sorted(self.verdicts.items())
            if index in undefined or verdict.kind == "unwritten"
        ]
        if tests and not self._run_all(kernel, [*sorted(undefined - set(tests)), *tests]):
            return False
        for index in (i for i in tests if self.verdicts[i].kind in ("passed", "partial")):
            self.notes[index] = f"{self.cells[index].label} passed once later cells had run"
        return True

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
        room = min(self.settings.sandbox.output_kb * 1024, self.room)
        outputs, request = Outputs(room), dict[str, Any]()
        if cell.points is not None:
            request["test"] = [function for function, _ in expected_checks(code)]
        try:
            reply = kernel.run(code, self.timeout, outputs, secret=bool(cell.hidden), **request)
        except KernelLost as lost:
            self._give_up(index, str(lost))
            return False
        self.room -= room - outputs.room
        count = reply.get("execution_count")
        cell.node.outputs = (cell.node.outputs if rests else []) + outputs.kept
        cell.node.execution_count = count if type(count) is int and count >= 0 else None

        if reply["timed_out"]:
            tried = index in self.instead
            self._give_up(index, f"was interrupted after {self.timeout:g} s")
            return tried or self._run(kernel, index)  # for what it defines below the hang
        if reply.get("exit"):
            self.notes[index] = f"{cell.label} calls exit(), which was ignored"
        elif outputs.cut:
            self.notes.setdefault(index, f"the output of {cell.label} was cut short")
        if reply["status"] != "ok":
            error = self.errors.setdefault(index, error_in(reply))
            own = cell.points is None and not cell.unchanged and len(rests) < MOST_FAILING_LINES
            if own and (rest := rest_of_cell(code, reply, cell.answers)):
                rests = [*rests, rest]
                failed = f"line {rests[0].line} of {cell.label} raises {error[:40]}"
                self.notes[index] = f"{failed}, and the lines that work were run"
                return self._run(kernel, index, rests)
        if cell.points is not None:
            verdict = self.verdicts[index] = score_test(code, cell.points, cell.hidden, reply)
            if verdict.score < cell.points and reply["status"] == "ok":
                cell.node.outputs.append(_error(verdict.headline))
        return True

    def _give_up(self, index: int, how: str) -> None:
        cell = self.cells[index]
        cell.node.outputs.append(_error(f"This cell {how}."))
        self.notes[index] = f"{cell.label} {how}"
        if cell.points is not None:
            self.verdicts[index] = Verdict(0, "stopped", f"the test {how}.")
            self.instead[index] = ""
        elif index in self.instead:
            self.notes[index] += ", and was left out"
            self.instead[index] = ""
        else:
            self.notes[index] += ", so only its definitions were run"
            self.instead[index] = definitions_only(cell.node.source)


def _error(text: str) -> NotebookNode:
    return new_output("error", ename="NotPassed", evalue=text, traceback=[text])
