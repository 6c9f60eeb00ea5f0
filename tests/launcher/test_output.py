import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab import launch
from ddplab.display import labelled
from ddplab.launcher.output import Output


@settings(derandomize=True, deadline=None, max_examples=60)
@given(count=st.integers(0, 3000), width=st.integers(0, 900), chunk=st.integers(50, 70_000))
def test_every_line_is_shown_or_counted(count, width, chunk):
    lines = [f"{number} {'é' * width}" for number in range(count)]
    data = "".join(f"{line}\n" for line in lines).encode()
    output = Output()
    for start in range(0, len(data), chunk):
        output.add(data[start : start + chunk])
    shown = output.lines()
    assert len(shown) <= 201
    position = 0
    for line in shown:
        if gap := re.fullmatch(r"\.\.\. (\d+) more lines? \.\.\.", line):
            position += int(gap[1])
        else:
            assert line == lines[position]
            position += 1
    assert position == count


def test_a_progress_bar_shows_its_last_state():
    output = Output()
    output.add(b"10%\r50%\r100%\r\nnext\n")
    assert output.lines() == ["100%", "next"]


def test_labels_line_up_past_ten_ranks():
    assert labelled([["a"], *[[]] * 9, ["b"]]) == ["[rank  0] a", "[rank 10] b"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not on PATH")
@pytest.mark.parametrize("streamed", [False, True])
def test_ranks_print_nothing_more_on_a_machine_that_is_offline(tmp_path, streamed):
    script = tmp_path / "job.py"
    if streamed:
        script.write_text("import torch\ntorch.distributed.init_process_group()\nprint('hi')")
        command = [Path(sys.executable).with_name("ddplab"), "run", "-n", "2", script]
    else:
        script.write_text("from ddplab import launch\nlaunch(print, 'hi')")
        command = [sys.executable, script]
    offline = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    done = subprocess.run([*offline, *command], capture_output=True, text=True, check=True)
    assert sorted(done.stdout.splitlines()) == ["[rank 0] hi", "[rank 1] hi"]


@pytest.mark.parametrize("quiet", [False, True])
def test_a_part_that_is_no_longer_watched_is_noted_unless_quiet(capsys, quiet):
    def main():
        from ddplab.instrument import operators

        operators.describe = None
        dist.barrier()

    (note,) = launch(main, quiet=quiet).unwatched
    assert (note in capsys.readouterr().out) != quiet
