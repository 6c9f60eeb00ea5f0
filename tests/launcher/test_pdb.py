"""pdb's prompt on a rank of `ddplab run`."""

import fcntl
import os
import pty
import select
import subprocess
import termios

import pytest
import torch.distributed as dist

from tests.launcher.scripts import finish, start
from tests.programs import failure

HEAD = """import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))
rank = dist.get_rank()
value = torch.tensor(10 + rank)
"""
TAIL = "dist.all_reduce(value)\nprint('sum', value.item())\n"


class Terminal:
    """A command in a pseudo-terminal, which is its controlling terminal."""

    def __init__(self, folder, *command):
        self.fd, theirs = pty.openpty()
        self.unread = ""
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)

    def until(self, text):
        while text not in self.unread:
            assert select.select([self.fd], [], [], 200)[0], self.unread
            self.unread += os.read(self.fd, 4096).decode(errors="replace")
        seen, _, self.unread = self.unread.partition(text)
        return seen

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


@pytest.mark.slow
def test_in_a_terminal_ranks_take_turns_and_the_group_waits(tmp_path):
    source = HEAD + "if rank == 1:\n    breakpoint()\n" + TAIL + "dist.breakpoint(0)\n"
    (tmp_path / "train.py").write_text(source + "breakpoint()\npass\npass")
    terminal = Terminal(tmp_path, "ddplab", "run", "train.py")
    try:
        assert "train.py(" in terminal.until("(Pdb rank 1) ")
        terminal.type("p value.add_(100)\n")
        assert "tensor(111)" in terminal.until("(Pdb rank 1) ")
        terminal.type("import time; time.sleep(2)\nwhere\n")  # past the group's timeout
        terminal.until("(Pdb rank 1) ")
        assert "launcher" not in terminal.until("(Pdb rank 1) ")
        terminal.type("c\n")
        terminal.until("sum 121")
        terminal.until("(Pdb rank 0) ")
        terminal.type("up\np value\n")
        terminal.until("tensor(121)")
        terminal.type("c\n")

        terminal.until("has stopped in pdb")  # both ranks stop, in either order
        terminal.until("(Pdb rank ")
        terminal.type("\x04")
        first = terminal.until(" goes on")[-1]
        terminal.until(f"(Pdb rank {1 - int(first)}) ")
        terminal.type("\x03")
        assert "Interrupted" in terminal.until("train.py:1")
        terminal.until("ddplab found")
        assert terminal.process.wait(200) == 1
    finally:
        terminal.close()


@pytest.mark.slow
def test_piped_commands_reach_a_scripts_own_rank_and_their_end_lets_it_go_on(tmp_path):
    source = """import torch.distributed as dist, torch.multiprocessing as mp
def work(rank):
    dist.init_process_group("gloo", "tcp://localhost:1234", rank=rank, world_size=2)
    if rank == 1:
        breakpoint()
        first = 6
        second = 7
    dist.barrier()
    breakpoint()
    print("done")
mp.start_processes(work, nprocs=2, start_method="fork")
"""
    typed = "until 8\r\np first * second\nc\n"
    code, out, err = finish(start(tmp_path, source, "train.py"), typed)
    assert code == 0, err
    assert "(Pdb rank 1) p first * second\n42\n" in out
    for rank in (0, 1):
        assert f"no more input, so rank {rank} goes on" in out
        assert f"[rank {rank}] done" in out


@pytest.mark.slow
def test_the_timeout_waits_for_the_prompt_and_quitting_is_explained(tmp_path):
    process = start(tmp_path, "breakpoint()\npass", "-n", "1", "--timeout", "4", "train.py")
    code, _, err = finish(process, "import time; time.sleep(5)\nquit\n")
    assert code == 1
    assert "pdb was quit" in err


def test_under_launch_dist_breakpoint_says_where_to_get_a_prompt():
    assert "debug_rank=0" in str(failure(lambda: dist.breakpoint(0)))
