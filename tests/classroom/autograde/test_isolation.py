"""A submission sees its own folder and the installed packages, and can use only so much."""

import json
import math
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from ddpgrade.classroom.autograde import bubblewrap, kernel_client, sandbox
from ddpgrade.classroom.autograde.outputs import Outputs
from ddpgrade.classroom.autograde.sandboxed_process import SandboxedProcess
from tests.classroom.autograde.needs import needs_bubblewrap
from tests.classroom.mishaps import add, edit, printed, results
from tests.classroom.tiny_course import (
    LESSON,
    REPOSITORY,
    RIGHT,
    configure,
    ddpgrade,
    hand_in,
    ready_course,
    snapshot,
)

LOOK_AROUND = """\
import json, os, socket

def works(action):
    try:
        action()
    except OSError:
        return False
    return True

seen = {{
    "files": [path for path in {paths!r} if works(lambda: open(path).close())],
    "folder": sorted(os.listdir()),
    "server": works(lambda: socket.create_connection(("127.0.0.1", {port}), 5).close()),
    "token": "COURSE_TOKEN" in os.environ,
}}
open("data.txt", "w").write("changed")
print("SEEN", json.dumps(seen))
"""
GREEDY = {
    "memory": (
        "import mmap, time\nblock = mmap.mmap(-1, 600 << 20)\n"
        "for page in range(0, len(block), 4096):\n    block[page] = 1\ntime.sleep(600)",
        "used more than 400 MB of memory",
    ),
    "processes": (
        "import subprocess\nall = [subprocess.Popen(['sleep', '600']) for _ in range(30)]\n"
        "all[0].wait()",
        "started more than 20 processes",
    ),
}


def look_around(tmp_path, monkeypatch, *options):
    """What a student's cell can reach, of things that this test has put in its way."""
    course = ready_course(tmp_path / "course")
    monkeypatch.setenv("COURSE_TOKEN", "made up")
    notebook = hand_in(course, "ada", RIGHT)
    notebook.with_name("data.txt").write_text("mine")
    paths = [
        str(path)
        for path in (
            course / "source" / LESSON / f"{LESSON}.ipynb",
            course / "gradebook.db",
            hand_in(course, "classmate", RIGHT),
            notebook,
            __file__,
            REPOSITORY / "pyproject.toml",
        )
    ]
    notebook.with_name("link.txt").symlink_to(paths[0])
    with socket.create_server(("127.0.0.1", 0)) as server:
        edit(notebook, add(LOOK_AROUND.format(paths=paths, port=server.getsockname()[1])))
        before = snapshot(course / "submitted")
        done = ddpgrade(course, "grade", LESSON, "--student=ada", *options)
    assert results(course)["ada"].score == 6.5
    assert snapshot(course / "submitted") == before
    return json.loads(printed(course, "ada").partition("SEEN")[2]), paths, done


@needs_bubblewrap
def test_a_submission_sees_only_a_copy_of_its_own_files(tmp_path, monkeypatch):
    seen, _, done = look_around(tmp_path, monkeypatch)
    assert seen == {"files": [], "folder": ["data.txt"], "server": False, "token": False}
    assert "Not isolated" not in done.stderr


@pytest.mark.slow
def test_without_the_sandbox_it_sees_everything_and_grading_says_so(tmp_path, monkeypatch):
    seen, paths, done = look_around(tmp_path, monkeypatch, "--no-sandbox")
    assert (seen["files"], seen["server"]) == (paths, True)
    assert "Not isolated" in done.stderr


@needs_bubblewrap
@pytest.mark.slow
def test_a_course_inside_a_shown_folder_is_covered(tmp_path, monkeypatch):
    (tmp_path / "shown.txt").write_text("as if the course were kept under /usr")
    monkeypatch.setattr(sandbox, "_SYSTEM", [*sandbox._SYSTEM, str(tmp_path)])
    monkeypatch.setattr(
        sys.modules[__name__],
        "LOOK_AROUND",
        f"open({str(tmp_path / 'shown.txt')!r}).close()\n{LOOK_AROUND}",
    )
    assert look_around(tmp_path, monkeypatch)[0]["files"] == []


def test_without_a_sandbox_nothing_outlives_a_grader_that_never_connected(tmp_path):
    (tmp_path / "files").mkdir()
    script = Path(sandbox.__file__).with_name("sandbox_main.py")
    command = [sys.executable, "-P", script, tmp_path, tmp_path / "work", *[str(2**32)] * 2, "0"]
    gone = {"DDPGRADE_GRADER": "0", "HOME": str(tmp_path)}
    # Its output ends only when the kernel has ended too.
    done = subprocess.run(command, env=gone, capture_output=True, timeout=120)
    assert done.returncode == 128 + signal.SIGKILL, done.stderr


def test_a_message_over_the_limit_is_dropped_unread(monkeypatch):
    monkeypatch.setattr(kernel_client, "_LARGEST_MESSAGE", 100_000)
    monkeypatch.setattr(kernel_client, "_GRACE", 3)  # for the rest of that cell's output
    limits = sandbox.Sandbox(enabled=not sandbox.unavailable())
    process = SandboxedProcess(limits, math.inf, threading.Event())
    small, large = Outputs(1_000_000), Outputs(1_000_000)
    with process.started({}, []), kernel_client.connected(process) as kernel:
        kernel.run("print('x' * 50_000)", math.inf, small)
        reply = kernel.run("print('x' * 200_000)", math.inf, large)
    assert len(small.kept[0].text) == 50_001
    assert reply["status"] == "ok" and "xxx" not in str(large.kept)


def test_without_bubblewrap_nothing_is_run_unless_asked(tmp_path, monkeypatch):
    course = ready_course(tmp_path / "course")
    configure(course, "c.Sandbox.enabled = True")
    hand_in(course, "ada", RIGHT)
    monkeypatch.setattr(bubblewrap, "program", lambda: None)
    done = ddpgrade(course, "grade", LESSON)
    assert done.exit_code == 1
    assert "bwrap is not on PATH" in done.stderr and "--no-sandbox" in done.stderr
    assert "--separate-user" in done.stderr
    assert not (course / "autograded").exists()


def test_on_windows_nothing_is_run_and_wsl_is_named(tmp_path, monkeypatch):
    course = ready_course(tmp_path / "course")
    hand_in(course, "ada", RIGHT)
    monkeypatch.setattr("ddpgrade.cli.sys", SimpleNamespace(platform="win32"))
    done = ddpgrade(course, "grade", LESSON, "--no-sandbox")
    assert done.exit_code == 1 and "Use WSL" in done.stderr
    assert not (course / "autograded").exists()


@needs_bubblewrap
@pytest.mark.slow
def test_a_greedy_cell_is_stopped_and_the_rest_is_graded(tmp_path):
    course = ready_course(tmp_path / "course")
    configure(course, "c.Sandbox.memory_mb = 400; c.Sandbox.processes = 20; c.Sandbox.disk_mb = 8")
    for student, (code, _) in GREEDY.items():
        edit(hand_in(course, student, RIGHT), add(code, before="double"))
    fill = (
        "try:\n    for n in range(20):\n        open(str(n), 'wb').write(bytes(1 << 20))\n"
        "except OSError as error:\n    print(error)"
    )
    edit(hand_in(course, "disk", RIGHT), add(fill))
    hand_in(course, "upload", RIGHT).with_name("model.pt").write_bytes(bytes(5 << 20))

    ddpgrade(course, "grade", LESSON)

    found = results(course)
    for student, (_, note) in GREEDY.items():
        assert found[student].score == 6.5
        assert note in found[student].notes[0]
    assert "No space left" in printed(course, "disk")
    assert "c.Sandbox.disk_mb" in found["upload"].reason


@pytest.mark.slow
def test_a_notebook_past_its_time_is_not_graded(tmp_path):
    course = ready_course(tmp_path / "course")
    configure(course, "c.Sandbox.seconds = 3")
    edit(hand_in(course, "ada", RIGHT), add("import time\ntime.sleep(600)"))
    ddpgrade(course, "grade", LESSON)
    result = results(course)["ada"]
    assert (result.score, result.reason) == (None, "it ran for more than 3 s (c.Sandbox.seconds)")
