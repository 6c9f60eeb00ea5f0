"""What lesson 08 says without showing it, its check under torchrun, and its train.py.

What it says of networks and of Slurm is held by tests/cluster, which needs root.
"""

import os
import re
import runpy
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from ddpgrade import CheckFailed, check
from ddplab import LaunchError, launch
from tests.cluster import reference
from tests.kernels import kernel_in
from tests.masters.lessons import LESSONS, answers_module, leaked, master

pytestmark = pytest.mark.lessons

answers = answers_module("08_multi_node")

SCRIPT = str(reference.LESSON / "train.py")


def test_agents_wait_ten_minutes_for_each_other():
    assert dynamic_rendezvous.RendezvousTimeout().join == timedelta(minutes=10)


def test_agents_are_sorted_by_name_as_text():
    arrivals = [("gpu9", 1), ("gpu12", 2), ("gpu10", 3)]
    agents = [dynamic_rendezvous._NodeDesc(host, pid, 0) for host, pid in arrivals]
    assert [agent.addr for agent in sorted(agents)] == ["gpu10", "gpu12", "gpu9"]


def test_the_check_runs_the_script_under_two_agents_of_two_ranks():
    def main(*args):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            shape = os.environ["GROUP_WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
            raise ValueError("{} agents of {}".format(*shape))
        answers.ported(*args)

    with pytest.raises(CheckFailed, match=r"(?s)fails under torchrun on 4 ranks.*2 agents of 2"):
        check("cluster_main", main, world_sizes=(4,))


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        ("rank_block", answers.block_from_a_list_of_owners),
        ("fetch_once", answers.fetch_under_a_lock),
        ("find_identity", answers.identity_from_a_table),
        ("shared_gpus", answers.gpus_named_by_strings),
        ("cluster_main", answers.main_repaired),
    ],
)
def test_a_right_answer_passes_at_other_sizes(exercise, answer, capsys):
    check(exercise, answer, seed=3, world_sizes=(1, 6))
    assert "passed on 1 and 6 ranks" in capsys.readouterr().out


def test_the_solution_is_alone_in_a_shell_that_salloc_opens():
    (cell,) = (cell for cell in master("08_multi_node").cells if cell.id == "find_identity")
    exec(cell.source, namespace := {})
    job = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}
    assert namespace["find_identity"](job | {"SLURM_STEP_ID": "4294967290"}) == (0, 0, 1)
    assert namespace["find_identity"](job | {"SLURM_STEP_ID": "0"}) == (0, 0, 4)


FETCH_WITH_A_HELPER = """
from os import getenv

FIRST = "0"

def leads_its_node():
    return getenv("LOCAL_RANK") == FIRST

def fetch_once(path, download):
    if leads_its_node() and not path.exists():
        download(path)
    dist.barrier()
"""


@pytest.mark.slow
def test_the_finales_script_takes_a_students_own_helper_along(tmp_path):
    def cell_with(text):
        cells = master("08_multi_node").cells
        return next(c.source for c in cells if c.cell_type == "code" and text in c.source)

    names = ["find_identity", "one_machine_main", "make_model", "cluster_main"]
    above = [cell_with("import shutil"), *(cell_with(f"def {name}(") for name in names)]
    with kernel_in(tmp_path) as kernel:
        for source in [*above, FETCH_WITH_A_HELPER]:
            assert kernel.run(source).error == ""
        finale = kernel.run(cell_with("def run_and_report("))
    assert "same weights as one process: True" in finale.text, finale.error


def test_the_files_to_take_away_hold_no_lessons_solution():
    text = "".join(file.read_text() for file in reference.LESSON.glob("train.*"))
    assert [name for lesson in LESSONS for name in leaked(master(lesson), text)] == []


@pytest.fixture
def run_script():
    """A local function is sent by value, which spares each rank this module's slow imports."""

    def run(*args):
        sys.argv = [SCRIPT, *args]
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_the_script_reaches_one_processs_weights(run_script, tmp_path):
    output = tmp_path / "new" / "weights.pt"
    args = [f"--epochs={reference.EPOCHS}", "--workers=1", f"--output={output}"]
    run = launch(run_script, *args, world_size=4, nodes=2, init=False, quiet=True)
    assert run.findings == []
    reference.assert_trained(output, world_size=4)
    assert len(re.findall(r"epoch \d+: [\d.]+ s,", run.output[0])) == reference.EPOCHS


def test_the_script_refuses_a_folder_as_its_output_before_it_trains(run_script, tmp_path):
    with pytest.raises(LaunchError, match="--output must name a file") as failure:
        launch(run_script, f"--output={tmp_path}", init=False, quiet=True)
    assert "epoch" not in failure.value.run.output[0]


def test_the_script_says_how_to_start_it(monkeypatch, capsys):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    with pytest.raises(SystemExit):
        runpy.run_path(SCRIPT, run_name="__main__")
    assert "start it with torchrun" in capsys.readouterr().err


@pytest.fixture
def until_it_joins(run_script):
    """Runs the script up to init_process_group, since simulated GPUs have no NCCL."""

    def run():
        with patch.object(dist, "init_process_group", side_effect=SystemExit) as join:
            try:
                run_script()
            except SystemExit:
                if not join.called:
                    raise
        return join.call_args.args, torch.cuda.current_device()

    return run


def test_the_script_takes_its_gpu_before_it_asks_for_nccl(until_it_joins):
    run = launch(until_it_joins, world_size=4, nodes=2, simulated_gpus=2, init=False, quiet=True)
    assert run.results == [(("nccl",), gpu) for gpu in (0, 1, 0, 1)]


def test_the_script_refuses_a_node_with_too_few_gpus(until_it_joins):
    with pytest.raises(LaunchError) as failure:
        launch(until_it_joins, simulated_gpus=1, init=False, quiet=True)
    assert "2 rank(s) and 1 usable GPU(s)" in "".join(failure.value.run.output)
