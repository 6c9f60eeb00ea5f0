"""The three scripts that lesson 14 prints end with the weights of one process."""

import re
import runpy
import socket
import subprocess
import sys

import pytest
import torch

from ddplab.torchrun import torchrun
from tests.masters.lessons import master

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", ["with_spawn.py", "with_accelerate.py", "with_lightning.py"])
def test_a_script_of_14_across_the_batch_equals_one_process(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(cell.source for cell in master("14_across_the_batch").cells)
    for code, name in re.findall(r"(?s)```python\n(# (\w+\.py).*?)```", text):
        (tmp_path / name).write_text(code)
    if script == "with_spawn.py":
        with socket.create_server(("127.0.0.1", 0)) as free:
            monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
        subprocess.run([sys.executable, script], check=True, timeout=600)
    else:
        torchrun(tmp_path / script, timeout=600)

    with torch.random.fork_rng([]):
        job = runpy.run_path("job.py")
    for inputs, targets in torch.utils.data.DataLoader(job["data"], batch_size=8):
        job["optimizer"].zero_grad()
        job["criterion"](job["net"](inputs), targets).backward()
        job["optimizer"].step()
    torch.testing.assert_close(torch.load("weights.pt"), job["net"].state_dict())
