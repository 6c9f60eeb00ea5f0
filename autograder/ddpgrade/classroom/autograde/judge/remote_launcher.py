"""How a check's launches reach the sandbox, and how the judge reads what comes back."""

import pickle
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddpgrade.classroom.autograde.mirror import read_folder, write_folder
from ddpgrade.classroom.autograde.rank_host import LARGEST_REPORT, LaunchRequest
from ddpgrade.classroom.autograde.stalls import MACHINE_ERRORS, Doubt
from ddpgrade.kit import Wrong, plain_data
from ddpgrade.kit.trial import Launcher, Probe, tampered
from ddplab import LaunchError, Run
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.launcher import serialization
from ddplab.torchrun import TorchrunError, TorchrunJob, TorchrunTimeout
from ddplab.torchrun_function import Outcome

# How a process ends that someone else has ended. It has no code if its parent went with it.
_FROM_OUTSIDE = {None, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGBUS}


@dataclass
class RemoteLauncher(Launcher):
    """`ask` carries a request to the sandbox, and returns its report.

    The check's temporary files are in `folder`. Ranks find them in a folder whose path has
    `theirs` in place of `ours`, two words of one length, so that a pickle can be edited.
    """

    answer_file: str
    ask: Callable[[bytes], bytes]
    folder: Path
    ours: str
    theirs: str
    doubt: Doubt = Doubt.NONE  # whether the machine could have changed how a launch ended

    def launch(self, fn: Probe, *args: Any, **options: Any) -> Run:
        match self._report(fn, args, options, under_torchrun=False):
            case "returned", Run(diagnosis=None) as run:
                return self._at_home(run)
            case "failed", (Run(diagnosis=Diagnosis() as diagnosis) as run, dict() as tracebacks):
                errors = {raised.type for raised in diagnosis.raised.values()}
                if diagnosis.kind in ("timeout", "died") or errors & MACHINE_ERRORS:
                    self.doubt = Doubt.COULD_BE_CHANCE
                raise LaunchError(diagnosis, self._at_home(run), tracebacks)
        raise tampered()

    def call_under_torchrun(self, fn: Probe, *args: Any, **options: Any) -> Outcome:
        self.doubt = Doubt.COULD_BE_CHANCE  # agents don't say why a rank ended
        no_job = TorchrunJob([], [""])
        match self._report(fn, args, options, under_torchrun=True):
            case "returned", Outcome() as outcome:
                return self._at_home(outcome)
            case "torchrun timed out", _:
                raise TorchrunTimeout("", no_job)
            case "torchrun failed", str(text):
                raise TorchrunError(text, no_job)
        raise tampered()

    def _report(
        self, fn: Probe, args: tuple[Any, ...], options: dict[str, Any], under_torchrun: bool
    ) -> tuple[Any, Any]:
        code = serialization.pack_call(fn, args).code
        request = LaunchRequest(
            self.answer_file,
            code.replace(self.ours.encode(), self.theirs.encode()),
            under_torchrun,
            options,
            str(self.folder).replace(self.ours, self.theirs),
            read_folder(self.folder),
        )
        report = self.ask(pickle.dumps(request))
        try:
            ending, outcome, files = plain_data.decode(report)
            write_folder(self.folder, files)
        except (ValueError, TypeError, AttributeError, OSError):
            self.doubt = Doubt.COULD_BE_CHANCE  # the judge's own disk may be full
            raise tampered() from None
        if ending == "too large":
            raise Wrong(f"it returns or writes over {LARGEST_REPORT // 2**21} MB.", kind="unusable")
        if ending == "broken":
            self.doubt = Doubt.COULD_BE_CHANCE
            raise Wrong("its ranks can't be started.", f"That raises {outcome}.", kind="unusable")
        return ending, outcome

    def _at_home(self, run: Any) -> Any:
        """The run, with the paths in its results as the check knows them."""
        theirs, ours = self.theirs.encode(), self.ours.encode()
        return replace(run, results=[own and own.replace(theirs, ours) for own in run.results])


def killed_from_outside(diagnosis: Diagnosis | None) -> bool:
    return bool(diagnosis and any(died.code in _FROM_OUTSIDE for died in diagnosis.died.values()))
