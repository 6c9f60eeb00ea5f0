"""Run a notebook so that an accident in one cell costs no other cell its points."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

from ddpgrade.classroom.autograde.kernel_client import KernelLost, SandboxedKernel
from ddpgrade.classroom.autograde.needs import prune
from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddpgrade.classroom.autograde.scoring import Verdict, expected_checks, judge
from ddpgrade.classroom.autograde.statements import definitions_only
from ddpgrade.classroom.course import NotGraded

_MOST_KERNELS = 5
_FULL_CELLS = 40  # a notebook keeps as much output as this many cells may
# What a failure looks like when a cell below defines its missing piece...
_TOO_EARLY = ("NameError", "is not defined", "not written yet", "not answered yet")
# ...and when a demonstration that was left out may have made it.
_LEFT_OUT = ("FileNotFoundError", "ModuleNotFoundError")


@dataclass
class CodeCell:
    """A code cell, which receives its outputs."""

    cell: NotebookNode
    label: str  # for notes
    given: bool = False  # the lesson's own, unchanged, and no test
    points: float | None = None  # only a test has them
    hidden: str = ""


@dataclass(frozen=True)
class RunSettings:
    sandbox: Sandbox
    cell_seconds: float | None
    private: Sequence[Path]
    every_cell: bool = False
    stop: threading.Event = field(default_factory=threading.Event)


def execute(
    steps: Sequence[CodeCell], files: Mapping[Path, Path], settings: RunSettings
) -> tuple[dict[str, Verdict], list[str]]:
    """The verdicts by grade id, and notes on what had to be worked around."""
    run = _Run(steps, settings)
    deadline = time.monotonic() + settings.sandbox.seconds
    for _ in range(_MOST_KERNELS):
        kernel = SandboxedKernel(settings.sandbox, deadline, settings.stop)
        with kernel.started(files, settings.private):
            if run.attempt(kernel):
                verdicts = sorted(run.verdicts.items())
                names = {steps[i].cell.metadata.nbgrader.grade_id: v for i, v in verdicts}
                return names, list(run.notes.values())
    raise NotGraded(f"it lost {_MOST_KERNELS} kernels: {'; '.join(run.notes.values())}")


class _Run:
    def __init__(self, steps: Sequence[CodeCell], settings: RunSettings) -> None:
        self.steps, self.settings = steps, settings
        self.timeout = settings.cell_seconds or math.inf
        self.whole = [step.cell.source for step in steps]
        optional = {index for index, step in enumerate(steps) if step.given}
        self.code = self.whole if settings.every_cell else prune(self.whole, optional)
        self.instead: dict[int, str] = {}  # for cells that must not be run again as they are
        self.verdicts: dict[int, Verdict] = {}
        self.failures: dict[int, str] = {}
        self.notes: dict[int, str] = {}
        self.room = 0

    def attempt(self, kernel: SandboxedKernel) -> bool:
        """Whether the verdicts stand. If not, another attempt will go differently."""
        self._prepare(kernel)
        self.failures.clear()
        self.room = self.settings.sandbox.output_kb * 1024 * _FULL_CELLS
        if not all(self._run(kernel, index) for index in range(len(self.steps))):
            return False

        # Students run cells in any order, so what came too early gets its turn at the end.
        early = self._failed_with(_TOO_EARLY)
        if tests := [index for index in early if index in self.verdicts]:
            others = [i for i in self._failed_with(("NameError",)) if i not in self.verdicts]
            if not all(self._run(kernel, index) for index in [*others, *tests]):
                return False
            for index in set(tests) - set(self.failures):
                self.notes[index] = f"{self.steps[index].label} passed once later cells had run"

        if self.code != self.whole and self._failed_with(_LEFT_OUT):
            self.code = self.whole
            return not any(index in self.verdicts for index in self.failures)
        return True

    def _prepare(self, kernel: SandboxedKernel) -> None:
        tests = [step.cell.source for step in self.steps if step.points is not None]
        calls = [call for test in tests for call in expected_checks(test)]
        exercises = sorted({name for function, name in calls if function == "check" and name})
        try:
            reply = kernel.run("", math.inf, Outputs(0), prepare=exercises)
        except KernelLost as lost:
            raise NotGraded(f"loading the checks {lost}") from None
        if reply["status"] != "ok":
            raise NotGraded(f"the checks don't load: {reply['ename']}: {reply['evalue']}")

    def _failed_with(self, signs: Sequence[str]) -> list[int]:
        return sorted(i for i, text in self.failures.items() if any(s in text for s in signs))

    def _run(self, kernel: SandboxedKernel, index: int) -> bool:
        """Whether the kernel is still there afterwards."""
        step, code = self.steps[index], self.instead.get(index, self.code[index])
        self.failures.pop(index, None)
        if not code.strip() and (step.points is None or index in self.instead):
            return True
        room = min(self.settings.sandbox.output_kb * 1024, self.room)
        outputs, request = Outputs(room), dict[str, Any]()
        if step.points is not None:
            request["test"] = [function for function, _ in expected_checks(code)]
        try:
            reply = kernel.run(code, self.timeout, outputs, secret=bool(step.hidden), **request)
        except KernelLost as lost:
            self._give_up(index, str(lost))
            return False
        self.room -= room - outputs.room
        count = reply.get("execution_count")
        step.cell.outputs = outputs.kept
        step.cell.execution_count = count if type(count) is int and count >= 0 else None

        if reply["timed_out"]:
            tried = index in self.instead
            self._give_up(index, f"was interrupted after {self.timeout:g} s")
            return tried or self._run(kernel, index)  # for what it defines below the hang
        if reply.get("exit"):
            self.notes[index] = f"{step.label} calls exit(), which was ignored"
        elif outputs.cut:
            self.notes.setdefault(index, f"the output of {step.label} was cut short")
        if reply["status"] != "ok":
            self.failures[index] = f"{reply.get('ename')}: {reply.get('evalue')}"
        if step.points is not None:
            verdict = self.verdicts[index] = judge(code, step.points, step.hidden, reply)
            if verdict.score < step.points and reply["status"] == "ok":
                step.cell.outputs.append(_error(verdict.headline))
        return True

    def _give_up(self, index: int, how: str) -> None:
        step = self.steps[index]
        step.cell.outputs.append(_error(f"This cell {how}."))
        self.notes[index] = f"{step.label} {how}"
        if step.points is not None:
            self.verdicts[index] = Verdict(0, f"the test {how}.")
            self.instead[index] = ""
        elif index in self.instead:
            self.notes[index] += ", and was left out"
            self.instead[index] = ""
        else:
            self.notes[index] += ", so only its definitions were run"
            self.instead[index] = definitions_only(step.cell.source)


def _error(text: str) -> NotebookNode:
    return new_output("error", ename="NotPassed", evalue=text, traceback=[text])
