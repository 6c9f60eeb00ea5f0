"""Running `ddplab run` as its user does."""

import json
import subprocess
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
JOIN = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"


def start(folder, source, *arguments, stdin=subprocess.PIPE):
    (folder / "train.py").write_text(source)
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(["ddplab", "run", *arguments], cwd=folder, **pipes)


def finish(process, typed=None):
    try:
        out, err = process.communicate(typed, timeout=300)
    finally:
        process.kill()
    return process.returncode, out, err


def reported(folder, source, *arguments):
    """The JSON report, stdout and stderr of a run."""
    code, out, err = finish(start(folder, source, "--json", "report.json", *arguments))
    report = json.loads((folder / "report.json").read_text())
    assert report["exit_code"] == code
    return report, out, err
