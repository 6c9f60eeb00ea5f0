"""`ddplab.record` under stock torchrun across two network namespaces, and under a real Slurm."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

import ddplab
from ddplab.trace.record_folder import list_folder
from tests.cluster.machines import PATIENCE, finish, require, two_machines
from tests.cluster.slurm import PROGRAMS, start_slurm
from tests.recording.records import JOB, explained
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

RECORD = ("-m", "ddplab.record", "--to", "records", "job.py")
# Python loads this as it starts. Each node has the same, and node-b's clock is an hour behind.
SKEW = """\
import socket, time
if socket.gethostname() == "node-b":
    true_time = time.time
    time.time = lambda: true_time() - 3600
"""


@pytest.fixture
def machines(tmp_path):
    require()
    shutil.copy(JOB, tmp_path)
    with two_machines(tmp_path) as both:
        for machine in both:  # without the guard against held groups: the recorder holds them
            machine.env["PYTHONPATH"] = f"{tmp_path / 'site'}:{Path(ddplab.__file__).parents[1]}"
        yield both


def during_hang(records):
    """The first report that has a diagnosis."""
    wait_until(lambda: records.exists() and list_folder(records).attempts, seconds=PATIENCE)

    def diagnosed():
        report = explained(records, "--patience=600")
        return report["diagnosis"] and report

    return wait_until(diagnosed, lambda: explained(records)["text"], PATIENCE)


def test_a_deadlock_across_nodes_with_skewed_clocks_during_and_after(machines, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SKEW)
    torchrun = ("torchrun", "--nnodes=2", "--master-addr=node-a", "--master-port=29500")
    agents = [
        machine.start(*torchrun, f"--node-rank={node}", *RECORD, "drift deadlock")
        for node, machine in enumerate(machines)
    ]
    during = during_hang(tmp_path / "records")
    assert (
        during["diagnosis"]["cause"] == "Deadlock: rank 0 waits for rank 1, which waits for rank 0."
    )
    assert [finding["kind"] for finding in during["findings"]] == ["replicas-diverged"]
    for words in ("2 ranks on 2 hosts", "Still running: ranks 0 and 1.", "clocks were up to 3"):
        assert words in during["text"]

    for agent in agents:
        (inside,) = psutil.Process(agent.pid).children()
        inside.send_signal(signal.SIGTERM)
    for agent in agents:
        finish(agent, succeeds=False)
    after = explained(tmp_path / "records")
    assert (after["diagnosis"], after["findings"]) == (during["diagnosis"], during["findings"])

    max(tmp_path.glob("records/*rank1*")).unlink()
    alone = explained(tmp_path / "records", "--patience=600")
    assert alone["diagnosis"]["kind"] != "deadlock" and "known of rank 1" in alone["text"]


def test_under_slurm_with_torchrun_and_with_srun_alone(machines, tmp_path):
    require(*PROGRAMS)
    start_slurm(machines)
    head, records = machines[0], tmp_path / "records"
    srun = ("srun", "--nodes=2", "--ntasks=2")
    meet = {"MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}
    finish(head.start(*srun, "python", *RECORD, "kill", env=meet), succeeds=False)
    killed = explained(records)["diagnosis"]
    assert (killed["kind"], killed["ranks"]) == ("died", [1])

    torchrun = ("torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node-a:29400")
    head.run(*srun, *torchrun, *RECORD, "none")
    healthy = explained(records, "--strict")
    assert healthy["exit_code"] == 0 and "Finished: ranks 0 and 1." in healthy["notes"]
    assert "attempt 1, of 2 ranks on 2 hosts" in healthy["text"]
    assert explained(records, "--attempt=0")["diagnosis"] == killed
