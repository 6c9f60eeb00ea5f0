"""`analyze` on a run's stored events gives what the live launch gave."""

import ctypes
import pickle
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from ddplab import LaunchError, launch
from ddplab.analysis import Analyzer, analyze
from ddplab.trace.events import Call, Group, Returned, Stopped, Waiting
from tests.programs import run_case


def record(monkeypatch, start):
    """The run that `start` launches, and the pickled events that its supervisor saw."""
    events, add = [], Analyzer.add
    with monkeypatch.context() as patch:
        patch.setattr(Analyzer, "add", lambda self, *pair: events.append(pair) or add(self, *pair))
        try:
            run = start()
        except LaunchError as error:
            run = error.run
    return run, pickle.dumps(events)


def on_rank_1(action):
    if dist.get_rank() == 1:
        action()
    dist.barrier()


RUNS = {
    "deadlock": lambda: run_case("send_send_deadlock"),
    "mismatch": lambda: run_case("uneven_batches"),
    "exception": lambda: run_case("unused_parameter"),
    "died": lambda: launch(on_rank_1, lambda: ctypes.string_at(0)),
    "timeout": lambda: launch(on_rank_1, lambda: time.sleep(600), timeout=0.5),
    "replicas-diverged": lambda: run_case("bypass_wrapper"),
    "epoch-repeats": lambda: run_case("missing_set_epoch"),
    "padded-samples": lambda: run_case("eval_padding"),
}


@pytest.mark.parametrize("kind", RUNS)
def test_a_stored_run_gets_the_analysis_of_the_live_one(monkeypatch, kind):
    run, stored = record(monkeypatch, RUNS[kind])
    assert (run.diagnosis or run.findings[0]).kind == kind

    events = pickle.loads(stored)
    assert analyze(iter(events))[:2] == (run.diagnosis, run.findings)
    rank_by_rank = sorted(events, key=lambda pair: pair[0])  # as from a file for each rank
    assert analyze(rank_by_rank)[:2] == (run.diagnosis, run.findings)


BARRIER = [(0, Call(0, 0, "barrier", Group("0", (0, 1)), position=1)), (0, Waiting((0,), 0))]


def test_a_run_that_is_not_over_is_diagnosed_only_once_it_is_lost():
    assert analyze(BARRIER, world_size=2) == analyze([]) == (None, [], [], [])
    assert analyze([*BARRIER, (1, Returned(b""))]).diagnosis.kind == "deadlock"
    assert analyze([*BARRIER, (1, Returned(b""))], diagnose=False).diagnosis is None
    stopped = analyze([*BARRIER, (0, Stopped(5)), (1, Stopped(5))]).diagnosis
    assert (stopped.kind, stopped.ranks) == ("timeout", (1,))


def test_it_needs_neither_torch_nor_pydantic():
    code = (
        "import sys, ddplab.cli, ddplab.quiz; from ddplab.analysis import analyze\n"
        "print(analyze([]).findings, {'torch', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] set()\n"
