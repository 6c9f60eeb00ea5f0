"""However a launch ends, none of its processes or files is left, and the next one works."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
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


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_children_that_left_their_ranks_session_are_ended(tmp_path, method):
    def main():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        script = "sleep 600 > /dev/null & echo $!"  # a daemon, whose own parent is gone
        daemon = subprocess.check_output(["sh", "-c", script], start_new_session=True)
        (tmp_path / os.environ["RANK"]).write_text(f"{child.pid} {int(daemon)}")
        if os.environ["RANK"] == "1":
            wait_until(lambda: (tmp_path / "0").exists() and (tmp_path / "0").read_text())
            os._exit(3)

    with pytest.raises(LaunchError, match="exited with code 3"):
        launch(main, start_method=method)
    pids = [int(pid) for file in tmp_path.iterdir() for pid in file.read_text().split()]
    assert len(pids) == 4
    assert all(map(is_gone, pids))


def test_a_launch_spares_the_daemon_of_another_that_is_running(tmp_path):
    def keeps_a_daemon():
        script = "sleep 600 > /dev/null & echo $!"
        daemon = int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
        (tmp_path / "begun").touch()
        wait_until((tmp_path / "over").exists)
        return daemon, is_gone(daemon)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, keeps_a_daemon, world_size=1)
        wait_until((tmp_path / "begun").exists)
        launch(int)
        (tmp_path / "over").touch()
        ((daemon, was_gone),) = running.result().results
    assert not was_gone
    assert is_gone(daemon)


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
    code = f"launch(main, hold_the_gil, timeout=None, start_method={method!r})"
    kernel.client.execute(code, stop_on_error=False)  # or the next cell may be aborted with it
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
