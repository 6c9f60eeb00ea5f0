"""`ddplab start`, from the checkout."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from ddplab.cli import app
from tests.classroom.tiny_course import snapshot
from tests.masters.lessons import LESSONS, REPOSITORY
from tests.waiting import wait_until


def start(*arguments):
    return CliRunner().invoke(app, ["start", *map(str, arguments)], catch_exceptions=False)


def test_it_copies_every_lesson_to_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert start("--no-lab").exit_code == 0

    copied = snapshot(tmp_path / "ddp-course")
    assert copied.pop(Path("Welcome.ipynb")) and copied.pop(Path(".ddplab-copied.json"))
    assert sorted({path.parts[0] for path in copied}) == LESSONS
    assert copied.items() <= snapshot(REPOSITORY / "notebooks").items()


def test_it_adds_what_is_missing_and_keeps_what_is_there(tmp_path):
    start(tmp_path, "--no-lab")
    notebook = tmp_path / LESSONS[0] / f"{LESSONS[0]}.ipynb"
    fresh = notebook.read_bytes()

    notebook.write_text("my work")
    assert "Added" not in start(tmp_path, "--no-lab").stdout
    assert notebook.read_text() == "my work"

    notebook.unlink()
    assert start(tmp_path, "--no-lab").stdout.count("Added") == 1
    assert notebook.read_bytes() == fresh


@pytest.mark.parametrize("place", [".", LESSONS[1], f"{LESSONS[1]}/my/notes"])
def test_from_inside_the_course_it_completes_that_course(tmp_path, monkeypatch, place):
    start(tmp_path, "--no-lab")
    (tmp_path / LESSONS[1] / f"{LESSONS[1]}.ipynb").unlink()
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(tmp_path / place)
    assert re.findall("Added (.*)", start("--no-lab").stdout) == [
        f"{LESSONS[1]}/{LESSONS[1]}.ipynb"
    ]
    assert not list(tmp_path.rglob("ddp-course"))


def test_a_file_in_the_way_is_named_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    done = start(tmp_path / "notes", "--no-lab")
    assert done.exit_code == 1
    assert "notes" in done.stderr and "a file is" in done.stderr
    assert (tmp_path / "notes").read_text() == "mine"


def test_it_refuses_the_folder_that_a_release_regenerates():
    done = start(REPOSITORY / "notebooks", "--no-lab")
    assert done.exit_code == 1
    assert "would delete your work" in done.stderr


@pytest.mark.parametrize("package", ["ddplab", "ddpgrade"])
def test_help_does_not_import_torch(package):
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([package, "--help"], env=profiled, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert f"{package}.cli" in imported
    assert "torch" not in imported
    assert package != "ddplab" or "pydantic" not in imported


def listening(lab):
    assert lab.poll() is None
    return [c.laddr for c in lab.net_connections() if not c.raddr]


def kernel_commands(lab):
    commands = []
    for child in lab.children():
        # JupyterLab looks for language servers with children that end at any moment.
        with contextlib.suppress(psutil.NoSuchProcess):
            commands.append(child.cmdline())
    return [argv for argv in commands if "ipykernel_launcher" in argv]


@pytest.mark.slow
def test_jupyterlab_listens_on_loopback_and_uses_this_environments_kernel(tmp_path):
    # Settings that another project may have left: its own python3 kernel, and another address.
    other = tmp_path / "other"
    (other / "kernels" / "python3").mkdir(parents=True)
    decoy = {"argv": ["another-python"], "display_name": "Other", "language": "python"}
    (other / "kernels" / "python3" / "kernel.json").write_text(json.dumps(decoy))
    (other / "jupyter_server_config.py").write_text("c.ServerApp.ip = '127.0.0.2'")
    (other / "nbgrader_config.py").write_text(f"c.Exchange.root = {str(tmp_path)!r}")
    settings = {"JUPYTER_PATH": str(other), "JUPYTER_CONFIG_DIR": str(other), "JUPYTER_TOKEN": "t"}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def api(path, data=None):
        with direct.open(f"http://127.0.0.1:{port}/api/{path}?token=t", data, 60) as reply:
            return json.load(reply)

    start(tmp_path / "my lessons", "--no-lab")  # a student who has opened nothing is still welcomed
    command = ["ddplab", "start", "my lessons", "--no-browser", f"--port={port}"]
    with psutil.Popen(command, cwd=tmp_path, env=os.environ | settings) as lab:
        try:
            assert wait_until(lambda: listening(lab)) == [("127.0.0.1", port)]
            names = sorted(entry["name"] for entry in api("contents")["content"])
            assert names == [*LESSONS, "Welcome.ipynb"]
            with direct.open(f"http://127.0.0.1:{port}/?token=t", timeout=60) as page:
                assert "/lab/tree/Welcome.ipynb" in page.url
                # With an exchange, a student keeps the panel that fetches and submits.
                hidden = re.findall(r"@jupyter/nbgrader:([\w-]+)", page.read().decode())
                assert hidden == ["formgrader", "course-list", "create-assignment"]

            api("kernels", b'{"name": "python3"}')
            kernels = wait_until(lambda: kernel_commands(lab))  # a command line is empty in exec
            assert [os.path.dirname(argv[0]) for argv in kernels] == [
                os.path.dirname(sys.executable)
            ]
        finally:
            lab.terminate()
