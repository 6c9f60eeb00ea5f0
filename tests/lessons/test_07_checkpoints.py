"""What lesson 07 says without showing it, and that its check's kills are what they claim to be."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.run import get_args_parser
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from ddpgrade import CheckFailed, check
from ddpgrade.exercises.lesson07_checkpoints.killing import die_after_writing
from ddplab import LaunchError, launch
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons
# Otherwise every rank would import this file, and pytest and nbformat with it, which takes seconds.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

answers = answers_module("07_checkpoints")


def write_by_name(state, path):
    torch.save(state, path)


def write_to_a_file_object(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def write_bytes(state, path):
    path.write_bytes(pickle.dumps(state))


def write_and_be_killed(write, path):
    die_after_writing(2000)
    try:
        write(torch.zeros(1000), path)
    finally:
        path.unlink()


@pytest.mark.parametrize("write", [write_by_name, write_to_a_file_object, write_bytes])
def test_a_kill_in_a_save_leaves_half_a_file_and_runs_no_cleanup(write, tmp_path):
    with pytest.raises(LaunchError, match="killed by SIGKILL"):
        launch(write_and_be_killed, write, tmp_path / "file", world_size=1)
    assert (tmp_path / "file").stat().st_size == 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        answers.loop(),
        answers.resume_by_seeding_each_step,
        answers.resume_saving_before_the_next_step,
    ],
)
def test_right_loops_pass_the_stages_before_torchrun(answer, capsys):
    check("train_resumably", answer, world_sizes=(3,))
    assert "passed on 3 ranks" in capsys.readouterr().out


@pytest.mark.slow
def test_the_last_stage_is_a_real_restart():
    def afraid_of_restarts(*arguments):
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) == 2:
            arguments[-1].path.unlink(missing_ok=True)
            dist.barrier()
        answers.loop()(*arguments)

    with pytest.raises(CheckFailed, match="weights aren't restored"):
        check("train_resumably", afraid_of_restarts, world_sizes=(2,))


def steps_from(state, count, rearranged):
    """Each step's data depends on the step and the rank alone."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 20))
    model = DDP(net, find_unused_parameters=not rearranged)  # that option keeps the first layout
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    first = 0
    if state:
        first = state["step"]
        model.module.load_state_dict(state["model"])
    for step in range(first, first + count):
        torch.manual_seed(10 * step + dist.get_rank())
        optimizer.zero_grad()
        model(torch.randn(4, 30)).square().mean().backward()
        optimizer.step()
    weights = parameters_to_vector(model.parameters()).detach()
    return weights, {"step": first + count, "model": model.module.state_dict()}


@pytest.mark.parametrize(
    ("world_size", "rearranged", "exact"), [(2, True, True), (3, True, False), (3, False, True)]
)
def test_a_restart_changes_the_last_digits_from_three_ranks_on(world_size, rearranged, exact):
    straight, _ = launch(steps_from, None, 6, rearranged, world_size=world_size).results[0]
    _, state = launch(steps_from, None, 3, rearranged, world_size=world_size).results[0]
    resumed, _ = launch(steps_from, state, 3, rearranged, world_size=world_size).results[0]
    torch.testing.assert_close(resumed, straight)
    assert torch.equal(resumed, straight) == exact


def first_step_with_private_disks(folder, epochs):
    class Seen(Exception):
        pass

    def note_and_stop(*_):
        raise Seen

    torch.manual_seed(0)
    model = DDP(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    if epochs > 1:
        optimizer.register_step_pre_hook(note_and_stop)
    path = folder / f"disk-{dist.get_rank()}.pt"
    args = SimpleNamespace(path=path, epochs=epochs, batch_size=1, save_every=4)
    dataset = TensorDataset(torch.randn(8, 1), torch.randn(8, 1))
    try:
        answers.loop()(model, optimizer, scheduler, nn.MSELoss(), dataset, args)
    except Seen:
        return scheduler.last_epoch, model.module.weight.grad.item()


def test_ranks_with_private_disks_resume_at_different_steps_and_average(tmp_path):
    launch(first_step_with_private_disks, tmp_path, 1)
    run = launch(first_step_with_private_disks, tmp_path, 2, quiet=True)
    steps, gradients = zip(*run.results, strict=True)
    assert steps == (4, 0)
    assert gradients[0] == gradients[1]


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(()).item()


def draws_in_a_worker():
    def draws(generator, indices=range(4)):
        loader = DataLoader(Augmented(), None, sampler=indices, num_workers=1, generator=generator)
        return list(loader)

    new = torch.Generator
    return draws(new()), draws(new()), draws(new().manual_seed(1)), draws(new(), [2, 3])


def test_workers_repeat_under_a_new_generator_and_do_not_resume():
    first, again, seeded, resumed = launch(draws_in_a_worker, world_size=1).results[0]
    assert first == again != seeded
    assert resumed == first[:2] != first[2:]


def test_the_sampler_has_no_state_dict():
    assert not hasattr(DistributedSampler, "state_dict")


def test_a_namespace_is_refused_and_so_is_a_path():
    for value in (Namespace(lr=0.1), SimpleNamespace(lr=0.1), Path("run")):
        torch.save(value, file := io.BytesIO())
        with pytest.raises(pickle.UnpicklingError):
            torch.load(io.BytesIO(file.getvalue()))


def test_torchrun_never_restarts_by_default():
    assert get_args_parser().get_default("max_restarts") == 0


# Of two ranks, gloo has the one with the higher address connect to the other, and on one address
# their random ports decide. So rank 1 gets the higher address, and rank 0 restarts late.
RESTARTING = """
import datetime, os, pathlib, signal, time
import torch.distributed as dist

restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = f"lo:{rank}"
if restarts:
    pathlib.Path(f"restarted-{rank}").touch()
if restarts and rank == 0:
    while not os.path.exists("restarted-1"):
        time.sleep(0.1)
    time.sleep(5)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))
dist.barrier()
if not restarts and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
"""
IN_A_NETWORK_OF_ITS_OWN = """
import fcntl, os, socket, struct, sys

SIOCSIFFLAGS, SIOCSIFADDR, UP = 0x8914, 0x8916, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
for name, address in [(b"lo:0", "127.0.0.2"), (b"lo:1", "127.0.0.3")]:
    request = struct.pack("16sH2x4s16x", name, socket.AF_INET, socket.inet_aton(address))
    fcntl.ioctl(socket.socket(), SIOCSIFADDR, request)
os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *sys.argv[1:]])
"""


@pytest.mark.slow
@pytest.mark.parametrize("new_store", [False, True])
def test_stock_torchrun_restarts_reliably_only_with_a_new_store(new_store, tmp_path):
    # Stock torchrun listens on every interface, so it gets a network with none but loopback.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a network namespace")
    (tmp_path / "train.py").write_text(RESTARTING)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    job = subprocess.run(
        [*unshare, sys.executable, "-c", IN_A_NETWORK_OF_ITS_OWN, *options, "train.py"],
        cwd=tmp_path,
        env={
            **os.environ,
            "TMPDIR": str(tmp_path),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(new_store)),
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ("connectFullMesh failed" in job.stderr) != new_store, job.stderr
    assert (job.returncode == 0) == new_store, job.stderr
