"""One try of a student's answer, at one world size. Student code only ever runs in ranks."""

import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ddpgrade.checking import UNSENDABLE
from ddpgrade.kit import plain_data
from ddpgrade.kit.crashes import Explainer, killed, verdict_on
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.inputs import arguments_of, check_lengths
from ddpgrade.kit.training import Model
from ddpgrade.kit.verdict import Wrong
from ddplab import LaunchError, Run, launch
from ddplab.analysis.words import counted
from ddplab.display import labelled
from ddplab.launcher.serialization import SerializationError
from ddplab.torchrun import TorchrunError, TorchrunTimeout
from ddplab.torchrun_function import Outcome, call_under_torchrun
from ddplab.trace.events import Call

Answer = Callable[..., Any]  # the student's function or class
Probe = Callable[..., Any]  # runs in each rank, and gets the answer as its first argument

_PRINTED_LINES_SHOWN = 8  # of each rank
# Where ranks can't be forked, starting them alone can use up a check's time, and a right answer
# would be told that it doesn't finish. So there each launch has only a limit of its own.
_SECONDS_WITHOUT_FORK = 300.0


class Launcher:
    """Starts a trial's ranks from this process. In grading, a subclass asks the sandbox to."""

    def launch(self, fn: Probe, *args: Any, **options: Any) -> Run:
        return launch(fn, *args, **options)

    def call_under_torchrun(self, fn: Probe, *args: Any, **options: Any) -> Outcome:
        return call_under_torchrun(fn, *args, **options)


@dataclass
class Trial:
    """What a check gets: seeded random data, and ways to run `answer` on `world_size` ranks.

    Wherever it takes arguments for the ranks, a `PerRank` gives each rank its own item. `options`
    go to `launch`. A launch that fails raises `Wrong`, in the words of the first of `crashes` that
    fits.
    """

    answer: Any  # only for the ranks: in grading, the check can't look into it
    world_size: int
    seed: int
    timeout: float  # for one launch
    deadline: float  # for the whole check, by time.monotonic
    launcher: Launcher = field(default_factory=Launcher)
    generator: torch.Generator = field(init=False)
    last_run: Run | None = field(init=False, default=None)  # a verdict shows what it printed

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed * 100 + self.world_size)

    @property
    def ranks(self) -> range:
        return range(self.world_size)

    @property
    def nodes(self) -> int:
        """The fewest nodes above one that the ranks split evenly over."""
        return next((n for n in range(2, self.world_size + 1) if self.world_size % n == 0), 1)

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator)

    def randint(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return int(torch.randint(low, high + 1, (), generator=self.generator))

    def randperm(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self.generator).tolist()

    def uneven_sizes(self, smallest: int = 1) -> list[int]:
        """A different size for each rank, in no particular order."""
        sizes = [smallest + 3 * rank + self.randint(0, 2) for rank in self.ranks]
        return [sizes[i] for i in self.randperm(self.world_size)]

    def seeded(self, model: Model, shrink: float = 1) -> Model:
        """`model`, with its weights drawn from `randn` and divided by `shrink`."""
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.copy_(self.randn(*parameter.shape) / shrink)
        return model

    def call(
        self,
        *args: Any,
        returns: type | None = None,
        crashes: Iterable[Explainer] = (),
        **options: Any,
    ) -> list[Any]:
        """What `answer(*args)` returns, by rank. Each result must be a `returns`, if given."""
        return self.call_each([args], returns=returns, crashes=crashes, **options)[0]

    def call_each(
        self,
        cases: Iterable[Sequence[Any]],
        *,
        returns: type | None = None,
        crashes: Iterable[Explainer] = (),
        **options: Any,
    ) -> list[list[Any]]:
        """Like `call` for each tuple of arguments, in one launch: by case, and then by rank."""
        by_case = self.run_each(operator.call, cases, crashes=crashes, **options)
        if returns:
            for results in by_case:
                expect_type(results, returns)
        return by_case

    def run(
        self, probe: Probe, *args: Any, crashes: Iterable[Explainer] = (), **options: Any
    ) -> Run:
        """Launch `probe(answer, *args)`, a function that sets the scene and reports what it saw."""
        try:
            return self._launch(probe, args, options)
        except LaunchError as error:
            raise verdict_on(error, crashes) from None

    def run_each(
        self, probe: Probe, cases: Iterable[Sequence[Any]], **options: Any
    ) -> list[list[Any]]:
        """Like `run` for each tuple of arguments, in one launch. Results are by case, then rank."""
        cases = list(cases)
        for args in cases:
            check_lengths(args, options.get("world_size", self.world_size))
        run = self.run(_probe_each, probe, cases, **options)
        if any(type(own) is not list or len(own) != len(cases) for own in run.results):
            raise tampered()
        return list(map(list, zip(*run.results, strict=True)))

    def run_until_killed(
        self, probe: Probe, *args: Any, crashes: Iterable[Explainer] = (), **options: Any
    ) -> bool:
        """Like `run`, for a probe that sends a rank SIGKILL. False if it never came to that."""
        try:
            self._launch(probe, args, options)
        except LaunchError as error:
            if killed("SIGKILL")(error):
                return True
            raise verdict_on(error, crashes) from None
        return False

    def torchrun(self, probe: Probe, *args: Any, nodes: int = 1, max_restarts: int = 0) -> Outcome:
        """Run `probe(answer, *args)` under real torchrun agents, with no group made for it.

        It can't explain a hang, so it comes after `run` has found no fault.
        """
        self.last_run = None
        cluster = counted(self.world_size, "rank")
        try:
            outcome = self.launcher.call_under_torchrun(
                _on_rank,
                probe,
                self.answer,
                args,
                world_size=self.world_size,
                nodes=nodes,
                max_restarts=max_restarts,
                timeout=self._seconds_left(),
            )
        except TorchrunTimeout:
            raise Wrong(
                "the check ran out of time under torchrun.",
                "Until then it had found no fault. If this machine is busy, run the check again "
                "when it isn't. If it is idle, look for a wait that never ends.",
                kind="timeout",
                cluster=cluster,
            ) from None
        except TorchrunError as error:
            lines = str(error).splitlines()
            raise Wrong("it fails under torchrun.", *lines, cluster=cluster) from None
        return replace(outcome, results=_decoded(outcome.results, self.world_size))

    @property
    def trace(self) -> list[list[Call]]:
        """Each rank's collectives, sends and recvs in the last launch."""
        return self.last_run.trace if self.last_run else []

    def printed(self) -> list[str]:
        """What the ranks printed in the last launch, as evidence for a student who is debugging."""
        if not self.last_run or not any(self.last_run.output):
            return []
        output = [text.splitlines()[-_PRINTED_LINES_SHOWN:] for text in self.last_run.output]
        return ["The ranks' last output:", *(f"  {line}" for line in labelled(output))]

    def _seconds_left(self) -> float:
        if sys.platform != "linux":
            return _SECONDS_WITHOUT_FORK
        return max(self.deadline - time.monotonic(), 1)

    def _launch(self, probe: Probe, args: tuple[Any, ...], options: dict[str, Any]) -> Run:
        timeout = min(self.timeout, self._seconds_left())
        usual = {"world_size": self.world_size, "quiet": True, "findings": False}
        options = {**usual, "timeout": timeout, **options}
        check_lengths(args, options["world_size"])
        try:
            run = self.launcher.launch(_on_rank, probe, self.answer, args, **options)
        except SerializationError as error:
            raise Wrong(UNSENDABLE, str(error), kind="unusable") from None
        except LaunchError as error:
            results = _decoded(error.run.results, options["world_size"], some_failed=True)
            self.last_run = error.run = replace(error.run, results=results)
            raise
        self.last_run = replace(run, results=_decoded(run.results, options["world_size"]))
        return self.last_run


def tampered() -> Wrong:
    """The verdict on ranks that report something other than what the check's own code sends."""
    return Wrong("its ranks don't report as the check told them to.", kind="unusable")


def _decoded(reports: list[Any], world_size: int, some_failed: bool = False) -> list[Any]:
    if type(reports) is not list or len(reports) != world_size:
        raise tampered()
    try:
        return [None if some_failed and not own else plain_data.decode(own) for own in reports]
    except plain_data.NotPlainData:
        raise tampered() from None


def _on_rank(probe: Probe, answer: Answer, args: Sequence[Any]) -> bytes:
    return plain_data.encode(probe(answer, *arguments_of(int(os.environ["RANK"]), args)))


def _probe_each(answer: Answer, probe: Probe, cases: Iterable[Sequence[Any]]) -> list[Any]:
    rank = int(os.environ["RANK"])  # there may be no group, and the answer may change the variable
    return [probe(answer, *arguments_of(rank, args)) for args in cases]
