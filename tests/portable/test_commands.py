"""The commands, and `ddplab.torchrun`, on any system."""

import subprocess
import sys

import pytest

from ddplab.torchrun import TorchrunError, torchrun

pytestmark = pytest.mark.slow

SUM = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
"""


def ddplab(*args, cwd):
    command = [sys.executable, "-c", "from ddplab.cli import app; app()", *args]
    done = subprocess.run(command, cwd=cwd, capture_output=True, stdin=subprocess.DEVNULL)
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def test_start_copies_the_lessons_to_a_folder_of_any_name(tmp_path):
    code, text = ddplab("start", "my 課程", "--no-lab", cwd=tmp_path)
    assert code == 0 and "Your lessons are in" in text, text
    code, text = ddplab("progress", cwd=tmp_path / "my 課程")
    assert code == 0 and "12_capstone" in text, text


def test_the_doctor_gets_the_right_sum_and_recommends_wsl_on_windows(tmp_path):
    _, text = ddplab("doctor", cwd=tmp_path)
    assert "2 ranks on gloo got the right sum" in text and "can't be examined" not in text, text
    assert ("install it in WSL" in text) == (sys.platform == "win32")


def test_run_diagnoses_a_scripts_hang(tmp_path):
    (tmp_path / "train.py").write_text(f"{SUM}if dist.get_rank() == 0:\n    dist.barrier()\n")
    code, text = ddplab("run", "train.py", cwd=tmp_path)
    assert code == 1 and "Deadlock" in text and "train.py:6" in text, text


def test_run_watches_a_scripts_own_ranks_or_names_wsl(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist, torch.multiprocessing as mp\n"
        "def main(rank):\n"
        "    dist.init_process_group('gloo', 'tcp://127.0.0.1:29500', rank=rank, world_size=2)\n"
        "    dist.barrier()\n"
        "if __name__ == '__main__':\n"
        "    mp.spawn(main, nprocs=2)\n"
    )
    code, text = ddplab("run", "train.py", cwd=tmp_path)
    assert (code, "WSL" in text) == ((2, True) if sys.platform == "win32" else (0, False)), text


def test_torchrun_stops_a_dead_ranks_peer_and_restarts_both(tmp_path):
    (tmp_path / "beside.py").write_text("MARK = '\\N{CHECK MARK}'")
    (script := tmp_path / "train.py").write_text(
        f"{SUM}import time, beside\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    time.sleep(600) if dist.get_rank() == 0 else os.kill(os.getpid(), 9)\n"
        "print(total.item(), beside.MARK)\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    job = torchrun(script, max_restarts=1, timeout=500)
    assert [attempt.output for attempt in job.attempts] == [["", ""], ["3 ✓", "3 ✓"]]


def test_torchrun_shows_a_scripts_error_and_no_frame_of_ours(tmp_path):
    (script := tmp_path / "train.py").write_text("import sys\n{}[sys.argv[1]]\n")
    with pytest.raises(TorchrunError, match="KeyError: 'lr'") as caught:
        torchrun(script, "lr", nproc_per_node=1, timeout=500)
    assert caught.value.job.attempts[0].errors[0].count('  File "') == 1
