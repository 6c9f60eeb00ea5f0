"""One try of a student's answer, at one world size. Student code only ever runs in ranks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ddpgrade.checking.evidence import was_killed
from ddpgrade.checking.verdict import Wrong
from ddplab import LaunchError, Run, launch
from ddplab.analysis.words import counted
from ddplab.display import labelled
from ddplab.launcher.serialization import SerializationError
from ddplab.torchrun import TorchrunError, TorchrunTimeout
from ddplab.torchrun_function import Outcome, call_under_torchrun

Answer = Callable[..., Any]  # the student's function or class

_PRINTED_LINES_SHOWN = 8  # of each rank


@dataclass
class Trial:
    """What an exercise gets to judge `answer` with."""

    answer: Any
    world_size: int
    seed: int
    timeout: float  # for one launch
    deadline: float  # for the whole check, by time.monotonic
    generator: torch.Generator = field(init=False)
    last_run: Run | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed * 100 + self.world_size)

    @property
    def nodes(self) -> int:
        """The fewest nodes above one that the ranks split evenly over."""
        return next((n for n in range(2, self.world_size + 1) if self.world_size % n == 0), 1)

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator)

    def randint(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return int(torch.randint(low, high + 1, (), generator=self.generator))

    def uneven_sizes(self, smallest: int = 1) -> list[int]:
        """A different size for each rank, in no particular order."""
        sizes = [smallest + 3 * rank + self.randint(0, 2) for rank in range(self.world_size)]
        return [sizes[i] for i in torch.randperm(self.world_size, generator=self.generator)]

    def run(
        self,
        probe: Callable[..., Any],
        *args: Any,
        explain: Callable[[LaunchError], Wrong | None] | None = None,
        **options: Any,
    ) -> Run:
        """Launch `probe(answer, *args)`; `options` go to `launch`. A failure raises `Wrong`.

        `explain` may recognise a failure as a known mistake, and say it in the exercise's words.
        """
        try:
            return self._launch(probe, args, options)
        except LaunchError as error:
            raise _verdict(error, explain) from None

    def run_until_killed(
        self,
        probe: Callable[..., Any],
        *args: Any,
        explain: Callable[[LaunchError], Wrong | None] | None = None,
        **options: Any,
    ) -> bool:
        """Like `run`, for a probe that sends a rank SIGKILL. False if it never came to that."""
        try:
            self._launch(probe, args, options)
        except LaunchError as error:
            if was_killed(error):
                return True
            raise _verdict(error, explain) from None
        return False

    def torchrun(
        self, probe: Callable[..., Any], *args: Any, nodes: int = 1, max_restarts: int = 0
    ) -> Outcome:
        """Run `probe(answer, *args)` under real torchrun agents, with no group made for it.

        It takes seconds and can't explain a hang, so it comes after `run` has found no fault.
        """
        self.last_run = None
        try:
            return call_under_torchrun(
                probe,
                self.answer,
                *args,
                world_size=self.world_size,
                nodes=nodes,
                max_restarts=max_restarts,
                timeout=self._seconds_left(),
            )
        except TorchrunTimeout:
            raise Wrong(
                f"the check ran out of time under torchrun, on {self.world_size} ranks.",
                "Until then it had found no fault. Starting real torchrun is heavy work, so if "
                "this machine is busy, run the check again when it isn't. If it is idle, look for "
                "a wait that never ends in a fresh interpreter.",
            ) from None
        except TorchrunError as error:
            raise Wrong(
                f"it fails under torchrun on {self.world_size} ranks.", *str(error).splitlines()
            ) from None

    def _seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1)

    def _launch(
        self, probe: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Run:
        timeout = min(self.timeout, self._seconds_left())
        options = {"world_size": self.world_size, **options}
        try:
            self.last_run = launch(
                probe, self.answer, *args, timeout=timeout, quiet=True, **options
            )
        except SerializationError as error:
            raise Wrong("it can't be sent to the ranks.", str(error)) from None
        except LaunchError as error:
            self.last_run = error.run
            raise
        return self.last_run

    def printed(self) -> list[str]:
        """What the ranks printed in the last run, as evidence for a student who is debugging."""
        if not self.last_run or not any(self.last_run.output):
            return []
        output = [text.splitlines()[-_PRINTED_LINES_SHOWN:] for text in self.last_run.output]
        return ["The ranks' last output:", *(f"  {line}" for line in labelled(output))]


def _verdict(error: LaunchError, explain: Callable[[LaunchError], Wrong | None] | None) -> Wrong:
    return _unwritten(error) or (explain and explain(error)) or _failed(error)


def _unwritten(error: LaunchError) -> Wrong | None:
    if error.kind == "exception" and error.diagnosis.cause.endswith("raised NotImplementedError"):
        site = next((row.site for row in error.diagnosis.evidence if row.site), None)
        return Wrong(
            "not written yet.",
            f"Replace `raise NotImplementedError()`{f' ({site})' if site else ''} with your code, "
            "and run that cell again.",
        )
    return None


def _failed(error: LaunchError) -> Wrong:
    count = error.run.world_size
    on = f"on {counted(count, 'rank')}"
    if error.run.nodes > 1:
        on += f" over {error.run.nodes} nodes"
    mistake = {
        "exception": f"it raises an error {on}.",
        "died": f"it ends the process {on}.",
        "deadlock": f"it would hang {on}.",
        "mismatch": f"the ranks' calls don't match {on}.",
        "timeout": f"it doesn't finish {on}.",
    }[error.kind]
    lines = str(error).splitlines()
    if error.kind == "timeout":
        lines[-1] = "Look for a loop that never ends, or a wait for something that never happens."
    return Wrong(mistake, *lines)
