"""The doctor on GPUs and under Slurm.

NO SAMPLE HERE WAS TAKEN FROM A DEVICE OR A CLUSTER. They are made up, in the formats that
nvidia-smi and Slurm document. tests/cluster runs the doctor under a real Slurm.
"""

import os
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.checkup import devices, examination, machine, nvidia
from ddplab.checkup.devices import VARIABLE, TorchBuild
from ddplab.checkup.remark import Remark

CUDA = TorchBuild("12.8", nccl=True, count=2)
MIG_LISTING = """\
GPU 0: NVIDIA A100 (UUID: GPU-0000-made-up)
GPU 1: NVIDIA A100 (UUID: GPU-1111-made-up)
  MIG 3g.20gb     Device  0: (UUID: MIG-aaaa-made-up)
  MIG 1g.5gb      Device  1: (UUID: MIG-bbbb-made-up)
"""
JOB = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1", "SLURM_CPUS_ON_NODE": "8"}


def gpu(index, mode="Default", mig="[N/A]", name="NVIDIA A100"):
    return f"{index}, GPU-{str(index) * 4}-made-up, {mode}, {mig}, 570.00, {name}\n"


TWO = gpu(0) + gpu(1)


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Runs the GPU examination with a stand-in nvidia-smi, and returns what needs a remedy."""

    def run(gpus=TWO, ranks=2, processes="", listing="", env=(), build=CUDA, code=0, sbatch=False):
        answers = {"--query-gpu=*": gpus, "--query-compute-apps=*": processes, "-L": listing}
        cases = "".join(f"{asked}) printf %s '{said}';;\n" for asked, said in answers.items())
        for name in ["nvidia-smi"] * (gpus is not None) + ["sbatch"] * sbatch:
            (tmp_path / name).write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\nexit {code}\n')
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(examination, "_torch_build", lambda: build)
        monkeypatch.setattr(machine, "all_reduce", lambda *call: [Remark("ok", "tried", str(call))])
        with patch.dict(os.environ, {"PATH": str(tmp_path), **dict(env)}, clear=True):
            remarks = list(examination.gpus(ranks))
        assert all(bool(r.remedy) == (r.status in ("caution", "problem")) for r in remarks)
        failed = any(remark.status == "problem" for remark in remarks)
        assert any(remark.topic == "tried" for remark in remarks) == bool(ranks and not failed)
        return [f"{r.status} {r.topic}: {r.text}" for r in remarks if r.remedy]

    return run


@pytest.mark.parametrize(
    "machine_",
    [
        {},
        {"gpus": None, "ranks": None},
        {"env": {VARIABLE: "1,0"}},
        {"env": {VARIABLE: "GPU-11,GPU-00"}},
        {"gpus": TWO + gpu(2, "Prohibited"), "env": {VARIABLE: "0,1"}},
        {"env": JOB | {"SLURM_GPUS_ON_NODE": "2", VARIABLE: "0,1"}, "sbatch": True},
        {"env": JOB | {"SLURM_JOB_GPUS": "4,5"}},
        {"env": JOB | {"SLURM_JOB_GPUS": "4,5", "SLURM_JOB_NODELIST": "big[1,3],node[0-2,7]"}},
        {"env": JOB | {"SLURM_JOB_GPUS": "4,5", "SLURM_JOB_NODELIST": "big,node1"}},
        {"gpus": "No devices were found\n", "code": 6, "env": JOB, "ranks": None},
        {
            "gpus": gpu(0, "Exclusive_Process") + gpu(1),
            "processes": "GPU-0000-made-up, 9, 30, nvidia-cuda-mps-server\n",
        },
    ],
)
def test_a_sound_machine_gets_no_complaint(examine, machine_):
    assert examine(**machine_) == []


BUSY = "GPU-1111-made-up, 4242, 900, /opt/a,b/python\n"


@pytest.mark.parametrize(
    ("machine_", "expected"),
    [
        ({"gpus": None}, ["problem GPUs: No NVIDIA GPU"]),
        ({"ranks": 4}, ["problem Ranks: 2 visible GPUs for 4 ranks"]),
        ({"gpus": "Driver/library version mismatch", "code": 18}, ["failed: Driver/library"]),
        ({"gpus": "something new"}, ["can't be read"]),
        ({"env": {VARIABLE: ""}}, ["hides every GPU", "0 visible GPUs"]),
        ({"env": {VARIABLE: "0,0"}}, ["listed twice", "0 visible GPUs"]),
        ({"env": {VARIABLE: "0,5,1"}}, ["'5' names no GPU", "1 visible GPU for"]),
        ({"build": TorchBuild(None, False, 0)}, ["problem PyTorch: This is a CPU build"]),
        ({"build": TorchBuild(None, False, 0), "ranks": None}, ["caution PyTorch"]),
        ({"build": TorchBuild("12.8", False, 2)}, ["no NCCL"]),
        ({"build": TorchBuild("13.0", True, 0)}, ["under driver 570.00"]),
        ({"gpus": gpu(0) + gpu(1, name="NVIDIA T4")}, ["caution GPUs: The models differ"]),
        ({"gpus": gpu(0) + gpu(1, "Prohibited")}, ["problem GPU 1: Its compute mode"]),
        ({"processes": BUSY}, ["caution GPU 1: Process 4242 (/opt/a,b/python) holds 900 MiB"]),
        ({"processes": f"GPU-0000-made-up, {os.getpid()}, [N/A], python"}, ["kernel holds memory"]),
        (
            {"gpus": gpu(0) + gpu(1, "Exclusive_Process"), "processes": BUSY},
            ["caution GPU 1: Its compute mode", "problem GPU 1: Process 4242"],
        ),
        (
            {"gpus": gpu(0, mig="Disabled") + gpu(1, mig="Enabled"), "listing": MIG_LISTING},
            ["problem GPU 1: It is in MIG mode, with 2 instances"],
        ),
        ({"sbatch": True}, ["problem Slurm: Slurm is installed and you are in no job"]),
        ({"env": {"SLURM_JOB_ID": "7"}}, ["isn't on one of its nodes"]),
        ({"env": JOB | {"SLURM_JOB_NODELIST": "big1,node[0,2-11],node12"}}, ["isn't on one"]),
        ({"env": JOB | {"SLURM_GPUS_ON_NODE": "1", "SLURM_STEP_ID": "0"}}, ["this step", "see 2"]),
        ({"env": JOB | {"SLURM_GPUS_ON_NODE": "1"}}, ["Too few for 2 ranks", "were granted 1"]),
        ({"env": JOB | {"SLURM_GPUS_ON_NODE": "4"}}, ["granted 4 GPUs and can see 2"]),
        ({"env": JOB | {"SLURM_STEP_GPUS": "0,1", "SLURM_CPUS_ON_NODE": "1"}}, ["share 1 CPU"]),
    ],
)
def test_each_obstacle_is_named_and_has_a_remedy(examine, machine_, expected):
    found = examine(**machine_)
    assert len(found) == len(expected), found
    assert all(words in remark for words, remark in zip(expected, found, strict=True)), found


def test_a_mig_instance_is_traced_to_its_gpu():
    gpus = nvidia.parse(gpu(0) + gpu(1, mig="Enabled"), "", MIG_LISTING)
    assert devices.visible(gpus, "MIG-bbbb-made-up") == ([gpus[1]], None)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["0", "1", "2", " 3", "-1", "x", ""]), max_size=5).map(",".join))
def test_cuda_visible_devices_is_read_as_pytorch_reads_it(setting):
    gpus = nvidia.parse("".join(map(gpu, range(4))), "", "")
    with patch.dict(os.environ, {VARIABLE: setting}):
        expected = torch.cuda._parse_visible_devices()
    assert [found.index for found in devices.visible(gpus, setting)[0]] == expected
