"""However a launch ends, none of its processes or files is left, and the next one works."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ddplab import LaunchError, launch
from tests.kernels import kernel_in
from tests.waiting import wait_until

# Each rank starts a loader worker and leaves a note of both. Then it does `finish`.
PROGRAM = """
import os, pathlib, re, tempfile
import torch, torch.distributed as dist
from ddplab import launch

class Pid(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, i): return os.getpid()

def hold_the_gil():
    re.match("(a+)+$", "a" * 99 + "b")

def main(finish):
    batches = iter(torch.utils.data.DataLoader(Pid(), num_workers=1))
    note = f"{os.getpid()} {next(batches).item()} {os.getppid()} {tempfile.gettempdir()}"
    pathlib.Path(f"draft{dist.get_rank()}").write_text(note)
    os.rename(f"draft{dist.get_rank()}", f"note{dist.get_rank()}")
    dist.barrier()
    finish()
"""


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Notes:
    def __init__(self, folder):
        wait_until(lambda: len(list(folder.glob("note*"))) == 2)
        notes = [note.read_text().split(" ", 3) for note in folder.glob("note*")]
        self.ranks_and_workers = [int(pid) for note in notes for pid in note[:2]]
        self.parents = {int(note[2]) for note in notes}
        self.temporary = Path(notes[0][3])

    def nothing_is_left(self):
        return all(map(is_gone, self.ranks_and_workers)) and not self.temporary.exists()


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    exec(PROGRAM, namespace)
    return namespace


def test_after_a_result(program, tmp_path):
    launch(program["main"], lambda: None)
    assert Notes(tmp_path).nothing_is_left()


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (lambda: 1 / 0, "exception"),
        (lambda: os._exit(3), "died"),
        pytest.param("hold_the_gil", "timeout", marks=pytest.mark.slow),
    ],
)
def test_after_a_failure(program, tmp_path, finish, kind):
    with pytest.raises(LaunchError) as failure:
        launch(program["main"], program.get(finish, finish), timeout=4 if kind == "timeout" else 60)
    assert failure.value.kind == kind
    assert Notes(tmp_path).nothing_is_left()
    assert launch(lambda: 1).results == [1, 1]


@pytest.mark.slow
def test_after_the_server_is_killed(program, tmp_path):
    def kill_the_server():
        if os.environ["RANK"] == "0":
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    with pytest.raises(LaunchError, match="died"):
        launch(program["main"], kill_the_server)
    wait_until(Notes(tmp_path).nothing_is_left)
    assert launch(lambda: 1).results == [1, 1]


def start_a_hang(kernel, folder, method):
    for note in folder.glob("note*"):
        note.unlink()
    kernel.client.execute(f"launch(main, hold_the_gil, timeout=None, start_method={method!r})")
    return Notes(folder)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_after_an_interrupt_and_then_a_killed_kernel(tmp_path, method):
    with kernel_in(tmp_path) as kernel:
        kernel.run(PROGRAM)
        notes = start_a_hang(kernel, tmp_path, method)
        kernel.manager.interrupt_kernel()
        assert kernel.client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert notes.nothing_is_left()

        # A child that the kernel forked outlives it, and must not keep the server alive.
        forked = kernel.run("import time\nif not (pid := os.fork()): time.sleep(600)\nprint(pid)")
        try:
            notes = start_a_hang(kernel, tmp_path, method)
            os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
            wait_until(lambda: notes.nothing_is_left() and all(map(is_gone, notes.parents)))
        finally:
            os.kill(int(forked.stream("stdout")), signal.SIGKILL)


@pytest.mark.slow
def test_after_a_restart(tmp_path):
    with kernel_in(tmp_path) as kernel:
        kernel.run(PROGRAM)
        notes = start_a_hang(kernel, tmp_path, "fork")
        kernel.manager.restart_kernel()
        wait_until(lambda: notes.nothing_is_left() and all(map(is_gone, notes.parents)))
        kernel.client.wait_for_ready(120)
        assert (
            kernel.run("from ddplab import launch\nprint(launch(int).results)").text == "[0, 0]\n"
        )


def test_launches_leave_no_descriptor_or_thread_behind():
    launch(int)
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    for _ in range(10):
        launch(int)
    wait_until(lambda: me.num_fds() <= before[0] and me.num_threads() <= before[1])
