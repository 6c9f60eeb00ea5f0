"""A failed launch's verdict follows from the diagnosis's fields, whatever its sentences say."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from ddpgrade.kit import PerRank, Trial, Wrong
from ddpgrade.kit.crashes import Crash, Mismatch, hangs, killed, raised, refused, verdict_on
from ddplab import LaunchError, launch

CRASHES = [
    Crash(Mismatch.SHAPES, "shapes."),
    Crash(Mismatch.DTYPES, "dtypes."),
    Crash(hangs, "hangs."),
    Crash([raised(KeyError), raised("plum")], "both."),
    Crash(raised(KeyError), "class."),
    Crash(refused("no-such-gpu"), "refused."),
    Crash(killed("SIGKILL"), "killed."),
]


def unwritten():
    raise NotImplementedError()


FAULTS = {
    "shapes.": lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
    "dtypes.": lambda: dist.all_reduce(torch.tensor([0, 0.0][dist.get_rank()])),
    "hangs.": lambda: dist.get_rank() or dist.barrier(),
    "both.": lambda: {}["plum"],
    "class.": lambda: {}["pear"],
    "refused.": lambda: torch.cuda.set_device(5),
    "killed.": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "it ends the process.": lambda: os._exit(3),
    "it raises an error.": lambda: [].pop() and "plum",  # the line's text is no sign
    "not written yet.": unwritten,
}


@pytest.mark.parametrize("mistake", FAULTS)
def test_rewording_a_diagnosis_changes_no_verdict(mistake):
    with pytest.raises(LaunchError) as failure:
        launch(FAULTS[mistake], simulated_gpus=1, quiet=True)
    error = failure.value
    misleading = "KeyError plum SIGKILL different shapes, and raised NotImplementedError"
    diagnosis = replace(error.diagnosis, cause=misleading, evidence=(), advice=misleading)
    for each in (error, LaunchError(diagnosis, error.run, {})):
        verdict = verdict_on(each, CRASHES)
        assert (verdict.mistake, verdict.diagnosis) == (mistake, each.diagnosis)


def test_each_rank_gets_its_own_item_and_a_short_list_is_refused():
    trial = Trial(lambda own, shared: own + shared, 2, 0, 60, time.monotonic() + 300)
    cases = [(PerRank([1, 2]), 10), (5, PerRank([1, 2]))]
    assert trial.call_each(cases, returns=int) == [[11, 12], [6, 7]]
    with pytest.raises(Wrong, match="must return a float"):
        trial.call(1, 2, returns=float)
    with pytest.raises(ValueError, match="1 items for 2 ranks"):
        trial.call(PerRank([1]), 2)
