"""What a user is told of a torch that is older or newer than the tested ones."""

import os
import subprocess
import sys

import pytest
import torch.distributed as dist

import ddplab
from ddplab import torch_versions
from ddplab.instrument import newer_names
from ddplab.torch_versions import NEWEST_TESTED, OLDEST
from tests.kernels import kernel_in
from tests.masters.lessons import REPOSITORY


@pytest.mark.parametrize(
    ("version", "refused", "noted"),
    [
        ("2.2.2", True, False),
        (f"{OLDEST}.0a0+git1f2e3d", False, False),
        (f"{NEWEST_TESTED}.9+cu130", False, False),
        ("2.100.0.dev20300101", False, True),
        ("3.0.0", False, True),
        (None, False, False),
    ],
)
def test_only_the_release_counts(version, refused, noted):
    assert bool(torch_versions.refusal(version)) == refused
    assert bool(torch_versions.note(version)) == noted


def test_pip_has_the_same_floor_and_no_cap():
    assert f'"torch>={OLDEST}",' in (REPOSITORY / "pyproject.toml").read_text()


def test_a_newer_name_is_added_only_where_it_is_missing():
    def run():
        kept = dist.reduce_scatter_single = object()
        del dist.all_gather_single
        newer_names.add()
        added = dist.all_gather_single is dist.all_gather_into_tensor
        return added, dist.reduce_scatter_single is kept

    assert ddplab.launch(run, world_size=1).results == [(True, True)]


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """A folder that comes first on the path of each new process."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


@pytest.fixture
def newer_torch(on_path):
    (info := on_path / "torch-9.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch\nVersion: 9.0\n")


@pytest.mark.slow
@pytest.mark.parametrize(("watched", "notes"), [(True, 1), (False, 0)])
def test_a_person_gets_the_note_once_and_a_batch_run_never(newer_torch, tmp_path, watched, notes):
    with kernel_in(tmp_path) as kernel:
        code = "import ddplab\nrun = ddplab.launch(print, 'ran')"
        text = "".join(kernel.run(code, watched).text for _ in range(2))
    assert (text.count("] ran"), text.count("torch 9.0 is newer")) == (4, notes)


@pytest.mark.slow
def test_a_scripts_run_has_the_note_once(newer_torch, tmp_path):
    (script := tmp_path / "train.py").write_text("print('ran')")
    done = subprocess.run(["ddplab", "run", "-n", "2", script], capture_output=True, text=True)
    assert done.stdout.count("] ran") == 2
    assert (done.stdout + done.stderr).count("torch 9.0 is newer") == 1


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_launch_on_an_old_torch_says_what_to_install(on_path, start_method):
    (on_path / "sitecustomize.py").write_text(
        "import sys\nif sys.flags.safe_path:\n    import torch\n    torch.__version__ = '2.2.2'\n"
    )
    code = f"import ddplab; ddplab.launch(print, world_size=1, start_method={start_method!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and torch_versions.refusal("2.2.2") in done.stdout + done.stderr
