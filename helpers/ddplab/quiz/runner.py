"""Running a question's code on real ranks."""

import linecache
import os
from dataclasses import dataclass, replace
from typing import Any

from ddplab.display import labelled
from ddplab.launcher.api import launch
from ddplab.launcher.run import LaunchError
from ddplab.quiz.model import Experiment

_PRELUDE = """\
import os
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from ddplab.gpus import where
"""


@dataclass(frozen=True)
class ExperimentResult:
    """What an experiment gave: the ranks' `output`, and the diagnosis as `error` if it failed."""

    succeeded: bool
    output: str
    error: str

    @property
    def text(self) -> str:
        return "\n".join(part for part in (self.output, self.error) if part)


def run(experiment: Experiment, advise: bool = False) -> ExperimentResult:
    """A diagnosis keeps its advice only with `advise`, since that often names the right option."""
    error = shown = ""
    try:
        ran = launch(
            _on_rank,
            experiment,
            world_size=experiment.world_size,
            nodes=experiment.nodes,
            init=experiment.init,
            simulated_gpus=experiment.simulated_gpus,
            quiet=True,
        )
    except LaunchError as failure:
        ran, error = failure.run, str(failure)
        shown = error if advise else str(replace(failure.diagnosis, advice=""))
    succeeded = experiment.raises in error if experiment.raises else not error and all(ran.results)
    output = "\n".join(labelled([text.splitlines() for text in ran.output]))
    return ExperimentResult(succeeded, output, shown)


def _on_rank(experiment: Experiment) -> bool:
    names: dict[str, Any] = {"__name__": "__main__"}
    names |= {name: int(os.environ[name.upper()]) for name in ("rank", "world_size", "local_rank")}
    exec(_PRELUDE, names)
    # A diagnosis calls each part by its file name, and quotes the line from linecache.
    parts = {"setup": experiment.setup, "the code": experiment.code, "report": experiment.report}
    for name, source in parts.items():
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        exec(compile(source, name, "exec"), names)
    return bool(eval(experiment.expect, names))
