"""`ddplab run` and `ddplab.record` on scripts whose tensors are on a real GPU."""

import re
from pathlib import Path

import pytest
import torch

from ddplab.torchrun import TorchrunError, torchrun
from tests.launcher.scripts import reported
from tests.masters.lessons import REPOSITORY
from tests.recording.records import explained

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("job.py")
BACKENDS = pytest.mark.parametrize("backend", ["nccl", "gloo"])


def run(folder, *arguments, options=("--timeout=60",), script=JOB):
    report, out, err = reported(folder, script.read_text(), *options, "train.py", *arguments)
    print(err)
    return report | {"text": err}, out


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def record(folder, *arguments):
    entry = folder / "entry.py"
    unhide = "import os\ndel os.environ['CUDA_VISIBLE_DEVICES']\n"  # our torchrun hides the GPUs
    entry.write_text(unhide + "from ddplab.record import main\nmain()\n")
    options = {"start_method": "spawn", "quiet": True, "timeout": 200}
    return torchrun(entry, "--to", folder / "records", JOB, *arguments, **options)


@BACKENDS
@pytest.mark.parametrize("kind", ["plain", "amp", "long"])
def test_a_right_script_trains_with_no_finding(backend, kind, tmp_path):
    report, out = run(tmp_path, backend, kind)
    assert (report["exit_code"], report["findings"]) == (0, []), report["text"]
    assert "stopped watching" not in report["text"]
    first, second = re.findall(r"weights (\S+)", out)
    assert first == second


@BACKENDS
@pytest.mark.parametrize(
    ("fault", "kind"), [("bypass", "replicas-diverged"), ("nan", "not-finite")]
)
def test_a_silent_bug_is_found(backend, fault, kind, tmp_path):
    report, _ = run(tmp_path, backend, fault)
    assert kind in kinds(report), report["text"]


@BACKENDS
@pytest.mark.parametrize(
    ("fault", "kind"), [("mismatch", "mismatch"), ("alone", "deadlock"), ("raise", "exception")]
)
def test_a_failure_is_diagnosed(backend, fault, kind, tmp_path):
    report, _ = run(tmp_path, backend, fault)
    assert report["diagnosis"]["kind"] == kind, report["text"]


def test_two_ranks_of_nccl_on_one_gpu_fail_as_a_dry_run_says(tmp_path):
    real, _ = run(tmp_path, "nccl", "one-host")
    assert "Duplicate GPU detected" in real["text"]
    dry, _ = run(tmp_path, "nccl", "plain", options=["--simulated-gpus=2"])
    assert "shared-gpu" in kinds(dry), dry["text"]


@pytest.mark.parametrize(("fault", "found"), [("long", False), ("bypass", True)])
def test_a_job_on_nccl_is_recorded(fault, found, tmp_path):
    record(tmp_path, "nccl", fault)
    report = explained(tmp_path / "records")
    print(report["text"])
    assert report["diagnosis"] is None, report["text"]
    assert ("replicas-diverged" in kinds(report)) if found else not kinds(report), report["text"]


@pytest.mark.parametrize(("fault", "kind"), [("mismatch", "mismatch"), ("busy", "timeout")])
def test_a_hang_that_nccl_times_out_is_explained(fault, kind, tmp_path):
    with pytest.raises(TorchrunError):
        record(tmp_path, "nccl", fault, 20)
    report = explained(tmp_path / "records")
    print(report["text"])
    assert report["diagnosis"]["kind"] == kind, report["text"]
    assert fault != "busy" or report["diagnosis"]["ranks"] == [1], report["text"]


def test_the_script_for_clusters_trains_on_cuda(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = REPOSITORY / "source/08_multi_node/train.py"
    report, out = run(tmp_path, "--device=cuda", options=["-n1"], script=script)
    assert (report["exit_code"], report["findings"]) == (0, []), report["text"]
    first, *_, last = map(float, re.findall(r"loss (\S+)", out))
    assert last < first / 2
    assert all(tensor.is_cpu for tensor in torch.load("weights.pt").values())
