"""A PyTorch that has lost a private name, as a later release may."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("start_method", "name"),
    [
        ("fork", "torch._C._current_graph_task_id"),  # needed at import
        ("spawn", "torch.nn.parallel.DistributedDataParallel._pre_forward"),
        ("fork", "torch.distributed.distributed_c10d._new_process_group_helper"),  # in a rank
    ],
)
def test_the_launch_names_what_is_missing_and_what_to_install(start_method, name, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif sys.flags.safe_path:\n    import torch\n    del {name}\n"
    )
    code = (
        "from ddplab import launch\n"
        f"try: launch(print, world_size=1, start_method={start_method!r})\n"
        "except RuntimeError as error: print(error)"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert f"ddplab needs {name}, which torch" in done.stdout
    assert "pip install torch==" in done.stdout
