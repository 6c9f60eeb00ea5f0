"""Watching changes nothing, and an error of ours never reaches the program."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ddplab import launch
from ddplab.torchrun import torchrun
from tests.analysis.findings.training import step, wrapped
from tests.programs import failure

UNHARMED = Path(__file__).with_name("unharmed.py")


@pytest.mark.slow
def test_results_warnings_and_compiled_graphs_are_as_under_torchrun(tmp_path):
    plain, watched, report = (tmp_path / f"{name}.json" for name in ("plain", "watched", "report"))
    torchrun(UNHARMED, str(plain), timeout=600)
    subprocess.run(["ddplab", "run", "--json", report, UNHARMED, watched], check=True)

    expected = json.loads(plain.read_text())
    assert json.loads(watched.read_text()) == expected
    assert "unharmed.py" in {file for file, _, _ in expected["warnings"]}
    assert expected["compile(DDP(model))"]["graphs"]
    said = json.loads(report.read_text())
    assert said["notes"] == []
    kinds = [finding["kind"] for finding in said["findings"]]
    assert kinds == ["same-random-numbers", "collective-in-graph"]  # both are in the script


def training(broken=None):
    """Trains with drift, after making one function of ours raise."""
    if broken:
        import pkgutil

        owner, name = broken.rsplit(".", 1)
        setattr(pkgutil.resolve_name(f"ddplab.instrument.{owner}"), name, lambda *_, **__: 1 / 0)
    torch.manual_seed(dist.get_rank())
    model, optimizer = wrapped()
    for number in range(4):
        step(model if number < 3 else model.module, optimizer)
    dist.barrier()
    return sum(parameter.sum().item() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("broken", "part", "finds_drift"),
    [
        ("operators.describe", "communication", False),
        ("recorder.Recorder._resume", "communication", False),
        ("gradient_sync.GradientSync.note_pass", "communication", False),
        ("phases.PhaseWatcher._end", "training", False),
        ("replicas.Replica.stepped", "the replicas", False),
        ("not_finite.NotFiniteWatcher._judge", "NaNs", True),
        ("random_states._states", "random numbers", True),
        ("models._is_in_graph", "the models", True),
        ("optimizer_use._is_nonzero", "the optimizers", True),
    ],
)
def test_an_error_of_ours_stops_one_part_and_is_reported(broken, part, finds_drift):
    run = launch(training, broken)
    assert run.results == launch(training).results
    (note,) = run.unwatched
    assert f"stopped watching {part} on ranks 0 and 1" in note and "ZeroDivisionError" in note
    assert [finding.kind for finding in run.findings] == ["replicas-diverged"] * finds_drift


def test_no_hang_is_invented_once_a_ranks_calls_go_unrecorded():
    def main():
        return training("operators.describe" if dist.get_rank() else None)

    assert "on rank 1" in launch(main).unwatched[0]


def test_the_programs_own_error_is_not_taken_for_ours():
    def main():
        wrapped()[0](torch.ones(2, 99))

    error = failure(main)
    assert "shapes cannot be multiplied" in str(error)
    assert error.run.unwatched == []


def test_an_error_from_the_programs_signal_handler_is_not_swallowed():
    def main():
        import signal

        from ddplab.instrument import not_finite

        def handler(number, frame):
            raise TimeoutError("the program's own")

        signal.signal(signal.SIGTERM, handler)
        not_finite.next_examined = lambda step: signal.raise_signal(signal.SIGTERM)
        step(*wrapped())

    assert failure(main).diagnosis.error.type == "TimeoutError"
