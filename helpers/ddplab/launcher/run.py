"""What a launch gives back: a `Run`, or a `LaunchError`."""

import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddplab.analysis.chrome_trace import save_chrome_trace
from ddplab.analysis.diagnosis import Diagnosis, Kind
from ddplab.analysis.findings.finding import Finding
from ddplab.display import show_diagnosis, show_error, show_results
from ddplab.display.views import problem_html
from ddplab.link import Link
from ddplab.trace.events import Call, GpuRequest, Rank
from ddplab.trace.observations import Span

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Run:
    """One launch. The lists before `findings` have an entry for each rank."""

    results: list[Any]
    output: list[str]
    trace: list[list[Call]]
    spans: list[list[Span]]
    gpu_requests: list[list[GpuRequest]]
    findings: list[Finding]
    checked: list[str]  # what was looked at for findings
    unwatched: list[str]  # the parts that ddplab stopped watching, and why
    nodes: int
    simulated_gpus: int | None
    diagnosis: Diagnosis | None  # only in the `run` of a `LaunchError`
    link: Link | None = None

    @property
    def world_size(self) -> int:
        return len(self.results)

    def timeline(self, start: float | None = None, end: float | None = None) -> "Figure":
        """A lane for each rank, with the fault marked if there was one.

        `start` and `end` choose a part, in the milliseconds that the whole picture shows.
        """
        from ddplab.plots.timeline import draw_timeline

        return draw_timeline(self, start, end)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the phases and calls to a .json file in Chrome's format, which Perfetto opens."""
        stand_ins = {"simulated GPUs": self.simulated_gpus, "emulated link": self.link}
        made_up = [name for name, used in stand_ins.items() if used]
        save_chrome_trace(path, self.trace, self.spans, self.diagnosis, made_up)

    def __repr__(self) -> str:
        return f"Run(results={reprlib.repr(self.results)})"

    def _ipython_display_(self) -> None:
        # A cell that ends in `launch(...)` shows the results, unless there are none.
        if any(result is not None for result in self.results):
            show_results(self.results)


class LaunchError(RuntimeError):
    """A launch failed. The text gives the cause, each involved rank's line, and what to try.

    `run` holds what was recorded until then, and `tracebacks` the full Python traceback of each
    rank that raised.
    """

    def __init__(self, diagnosis: Diagnosis, run: Run, tracebacks: dict[Rank, str]) -> None:
        super().__init__(str(diagnosis))
        self.diagnosis = diagnosis
        self.kind: Kind = diagnosis.kind
        self.ranks: list[Rank] = list(diagnosis.ranks)
        self.run = run
        self.tracebacks = tracebacks

    def timeline(self, start: float | None = None, end: float | None = None) -> "Figure":
        """The run's timeline, with the fault marked."""
        return self.run.timeline(start, end)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnosis, self.run, self.tracebacks)

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of our frames, which would bury the diagnosis.
        return show_error(f"LaunchError: {self}", lambda: problem_html(self.diagnosis))


@contextmanager
def expect_failure() -> Iterator[None]:
    """Show the diagnosis of a launch that is meant to fail, and let the notebook go on."""
    try:
        yield
    except LaunchError as error:
        show_diagnosis(error.diagnosis)
    else:
        raise AssertionError("This launch was expected to fail, and it didn't.")
