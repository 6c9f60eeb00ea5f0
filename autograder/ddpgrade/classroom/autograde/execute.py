"""Run a notebook and score its tests, with a second try for what may be the machine's fault."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

from ddpgrade.classroom.autograde.check_calls import split
from ddpgrade.classroom.autograde.demonstrations import plan
from ddpgrade.classroom.autograde.judge.client import Judge, Judges
from ddpgrade.classroom.autograde.kernel_client import connected
from ddpgrade.classroom.autograde.notebook_run import CodeCell, NotebookRun, TestRun, error_output
from ddpgrade.classroom.autograde.rank_host_client import RankHostClient
from ddpgrade.classroom.autograde.sandbox import Sandbox
from ddpgrade.classroom.autograde.sandboxed_process import KernelLost, SandboxedProcess
from ddpgrade.classroom.autograde.scoring import Check, CheckOutcome, Scored, Verdict, score_test
from ddpgrade.classroom.autograde.stalls import Doubt, Turns
from ddpgrade.classroom.course import NotGraded

_MOST_KERNELS = 5
# How it would show if a cell that was left out had been needed after all.
_SOMETHING_MISSING = {
    *("NameError", "AttributeError", "KeyError"),
    *("FileNotFoundError", "ImportError", "ModuleNotFoundError"),
}
_UNDECIDED = {
    Doubt.STALLED: "was held up, or got too little CPU time",
    Doubt.KILLED: "lost a process that something else killed, perhaps for lack of memory",
}


@dataclass(frozen=True)
class RunSettings:
    """The limits and options under which a lesson's notebooks are run. Close it afterwards."""

    sandbox: Sandbox
    cell_seconds: float | None
    private: Sequence[Path]  # what the sandbox must hide
    judges: Judges
    every_cell: bool = False
    stop: threading.Event = field(default_factory=threading.Event)
    turns: Turns = field(default_factory=Turns)

    def close(self) -> None:
        self.judges.close()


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
    done = _decided(cells, files, settings, planned.closing, skipped, {})
    if skipped and done.failed() and not _SOMETHING_MISSING.isdisjoint(done.errors()):
        guesses = {i: test for i, test in done.tests.items() if test.scored.is_wrong_guess}
        done = _decided(cells, files, settings, planned.closing, frozenset(), guesses)
    verdicts, notes = {}, done.run.notes
    for index, test in sorted(done.tests.items()):
        cell = cells[index]
        verdicts[cell.node.metadata.nbgrader.grade_id] = test.scored.verdict
        cell.node.outputs = test.outputs
        if test.is_second_run and test.scored.verdict.kind in ("passed", "partial"):
            notes[index] = f"{cell.label} passed once later cells had run"
    return verdicts, list(notes.values())


def _decided(
    cells: Sequence[CodeCell],
    files: Mapping[Path, Path],
    settings: RunSettings,
    closing: int,
    skipped: frozenset[int],
    settled: dict[int, "_Test"],
) -> "_Execution":
    """An execution in which every lost point is the student's doing. Raises `NotGraded`."""

    def executed(kept: dict[int, _Test]) -> _Execution:
        run = NotebookRun(
            cells, closing, skipped, settings.cell_seconds, settings.sandbox.output_kb
        )
        execution = _Execution(run, settings, kept)
        execution.finish(files)
        return execution

    with settings.turns.together():
        first = executed(settled)
    doubts, failed = first.doubts(), first.failed()
    if not doubts:
        return first
    # Any test may have failed for what an ordinary cell didn't get to define.
    again = failed if doubts.keys() - failed else doubts.keys()
    with settings.turns.alone():
        second = executed({i: test for i, test in first.tests.items() if i not in again})
    for index, doubt in second.doubts().items():
        # Some notebooks kill their own kernel, to restart it in Colab.
        own_doing = cells[index].points is None and doubt is doubts.get(index) is Doubt.KILLED
        if doubt in _UNDECIDED and not own_doing:
            raise NotGraded(
                f"{cells[index].label} {_UNDECIDED[doubt]}, also when it was tried alone. "
                "Grade again when the machine is idle"
            )
    for index in failed - second.failed():
        second.run.notes[index] = f"{cells[index].label} passed on a second try, alone"
    return second


@dataclass(frozen=True)
class _Test:
    """A scored test cell, with the outputs that Formgrader shows under it."""

    scored: Scored
    outputs: list[NotebookNode]
    doubt: Doubt
    is_second_run: bool = False


class _Execution:
    """A notebook's run in a sandbox, and then the judging of its tests in the same one."""

    def __init__(self, run: NotebookRun, settings: RunSettings, settled: dict[int, _Test]) -> None:
        self.run, self.settings, self.tests = run, settings, settled
        tests = (cell.node.source for cell in run.cells if cell.points is not None)
        self.exercises = sorted({name for test in tests for name in split(test).exercises})

    def failed(self) -> set[int]:
        """The failed tests that another run could pass."""
        scored = {i: test.scored for i, test in self.tests.items()}
        return {i for i, s in scored.items() if s.verdict.kind != "passed" and not s.is_wrong_guess}

    def errors(self) -> set[str | None]:
        """The types of the exceptions in cells and in ranks."""
        return {*self.run.errors.values(), *(test.scored.raised for test in self.tests.values())}

    def doubts(self) -> dict[int, Doubt]:
        """The cells in which the machine may have cost points."""
        failed = self.failed()
        doubts = {i: doubt for i, doubt in self.run.doubts.items() if i not in self.tests}
        doubts |= {i: self.tests[i].doubt for i in failed}
        return {i: doubt for i, doubt in doubts.items() if doubt} if failed else {}

    def finish(self, files: Mapping[Path, Path]) -> None:
        settings = self.settings
        deadline = time.monotonic() + settings.sandbox.seconds
        for _ in range(_MOST_KERNELS):
            process = SandboxedProcess(
                settings.sandbox, deadline, settings.stop, self.exercises, self.run.watch.look
            )
            with contextlib.ExitStack() as stack:
                judge = functools.cache(lambda: stack.enter_context(settings.judges.borrowed()))
                if self.exercises:
                    judge()  # it loads PyTorch while the sandbox does
                stack.enter_context(process.started(files, settings.private))
                kernel = stack.enter_context(connected(process))
                host = stack.enter_context(contextlib.closing(RankHostClient(process)))
                process.seal()
                if self.run.attempt(kernel) and self._score_all(host, judge):
                    return
        raise NotGraded(f"it lost {_MOST_KERNELS} kernels: {'; '.join(self.run.notes.values())}")

    def _score_all(self, host: RankHostClient, judge: Callable[[], Judge]) -> bool:
        """Whether the sandbox lasted to the end.

        Ranks see a hidden test's inputs. So those tests come last, and from then on nothing that
        the sandbox says reaches the student.
        """
        cells = self.run.cells
        try:
            if self.exercises:
                judge().load(self.exercises, host)
        except KernelLost as lost:
            raise NotGraded(f"after its last cell, something {lost}") from None

        def check(id: str, file: str, options: dict[str, Any]) -> CheckOutcome:
            return judge().check(id, file, options, host)

        tests = (
            i for i, cell in enumerate(cells) if cell.points is not None and i not in self.tests
        )
        for index in sorted(tests, key=lambda index: bool(cells[index].hidden)):
            host.allow(self.run.timeout)
            self.run.watch.restart()
            try:
                self.tests[index] = self._score(index, check)
            except KernelLost as lost:
                self.run.give_up(index, str(lost), self.run.watch.doubt_on_loss(host.process))
                self.tests[index] = self._score(index, check)
                return False
        return True

    def _score(self, index: int, check: Check) -> _Test:
        cell, doubt = self.run.cells[index], self.run.doubts.get(index, Doubt.NONE)
        if how := self.run.stopped.get(index):
            verdict = Verdict(0, "stopped", f"the test {how}.")
            return _Test(Scored(verdict), [error_output(f"This cell {how}.")], doubt)
        runs = self.run.tests[index]
        run = runs[0]
        scored = score_test(cell.node.source, cell.points or 0, cell.hidden, run.reply, check)
        came_early = scored.raised == "NameError" or scored.verdict.kind == "unwritten"
        if came_early and _differ(run, runs[-1]):
            run = runs[-1]
            scored = score_test(cell.node.source, cell.points or 0, cell.hidden, run.reply, check)
        stalled = self.run.watch.doubt(timed_out=scored.doubt is not Doubt.NONE)
        said = [new_output("stream", name="stdout", text=f"{line}\n") for line in scored.passes]
        failure = [error_output(scored.failure, "CheckFailed")] if scored.failure else []
        outputs = [*said, *run.outputs, *failure]
        return _Test(scored, outputs, max(doubt, scored.doubt, stalled), run is not runs[0])


def _differ(first: TestRun, second: TestRun) -> bool:
    fields = ("status", "evalue", "handed_in")
    return any(first.reply.get(name) != second.reply.get(name) for name in fields)
