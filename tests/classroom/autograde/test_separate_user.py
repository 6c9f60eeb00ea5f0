"""Grading as root without bubblewrap: each running submission is a user of its own.

The grader runs in a container of the test's making, which has Docker's usual capabilities, its
own temporary folders and no network, and in which anyone may run Python.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ddpgrade.classroom.autograde import bubblewrap, run_as_user, sandbox
from ddpgrade.classroom.autograde import separate_user as module
from ddpgrade.classroom.autograde.run_as_user import processes_of
from ddpgrade.classroom.autograde.separate_user import separate_user
from ddpgrade.classroom.course import CourseError
from tests.classroom.autograde.needs import needs_bubblewrap, needs_root
from tests.classroom.autograde.test_isolation import GREEDY
from tests.classroom.mishaps import add, edit, printed, results
from tests.classroom.tiny_course import LESSON, RIGHT, configure, ddpgrade, hand_in, ready_course

pytestmark = [needs_root, pytest.mark.slow]

DOCKERS = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]
GRADE = shlex.join([sys.executable, "-c", "from ddpgrade.cli import app; app()", "grade", LESSON])
LOOK_AROUND = """\
import glob, json, os, psutil, socket, subprocess, time

def works(action):
    try:
        action()
    except (OSError, psutil.Error):
        return False
    return True

uid = os.getuid()
for folder in ("/tmp", "/var/tmp", "/dev/shm", "/tmp/closed/open"):
    os.makedirs(f"{folder}/left-{uid}/inner")
subprocess.run(["ipcmk", "-Q"])
subprocess.run("setsid sleep 600 &", shell=True, stdout=subprocess.DEVNULL)
open(f"/tmp/here-{uid}", "w").close()
while len(glob.glob("/tmp/here-*")) < 2:
    time.sleep(0.05)
others = [each for each in psutil.process_iter(["uids"]) if each.info["uids"].real != uid]
theirs = [e.path for e in os.scandir("/tmp") if e.stat().st_uid not in (0, uid)]
seen = {
    "uid": uid,
    "groups": [os.getgid() - uid, *os.getgroups()],
    "others": len({each.info["uids"].real for each in others}),
    "signalled": [each.pid for each in others if works(lambda: os.kill(each.pid, 0))],
    "inspected": [each.pid for each in others if works(each.cwd)],
    "folders": [path for path in [*theirs, "/course"] if works(lambda: os.listdir(path))],
    "token": "COURSE_TOKEN" in os.environ,
    "network": os.readlink("/proc/self/ns/net"),
    "loopback": works(lambda: socket.create_server(("127.0.0.1", 0)).close()),
}
print("SEEN", json.dumps(seen))
open(f"/tmp/done-{uid}", "w").close()
while len(glob.glob("/tmp/done-*")) < len(glob.glob("/tmp/here-*")):
    time.sleep(0.05)
"""


def in_container(course, script, capabilities=DOCKERS):
    """Run a shell script as root, with the course at /course."""
    temporary = ["/tmp", "/var/tmp", "/dev/shm", "/tmp/closed/open"]
    above = sorted({folder for path in sandbox._shown() for folder in path.parents})
    command = [
        *(bubblewrap.program(), "--unshare-pid", "--unshare-net", "--unshare-ipc"),
        *("--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"),
        *(word for name in capabilities for word in ("--cap-add", f"CAP_{name}")),
        *(word for folder in temporary for word in ("--perms", "1777", "--tmpfs", folder)),
        *(word for folder in above for word in ("--dir", folder)),  # empty, and open to anyone
        *sandbox._mounts([]),
        *sandbox._identity(course.parent),
        *("--bind", course, "/course", "--chdir", "/course", "--setenv", "HOME", "/home"),
        *("--setenv", "COURSE_TOKEN", "made up", "--unsetenv", "TMPDIR", "sh", "-c", script),
    ]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def course(tmp_path):
    root = ready_course(tmp_path / "course")
    root.chmod(0o700)
    return root


@needs_bubblewrap
@pytest.mark.parametrize("more", [[], ["SYS_ADMIN", "NET_ADMIN"]])
def test_two_submissions_reach_nothing_and_leave_nothing(course, more):
    for student in ("ada", "bob"):
        edit(hand_in(course, student, RIGHT), add(LOOK_AROUND))
    left = "find /tmp /var/tmp /dev/shm -uid +0; grep -l '^Uid:.[1-9]' /proc/[0-9]*/status"
    script = f"{GRADE} --separate-user --jobs=2; echo LEFT; {left}; tail -n +2 /proc/sysvipc/msg"

    done = in_container(course, script, DOCKERS + more)

    assert [result.score for result in results(course).values()] == [6.5, 6.5], done
    assert done.stdout.endswith("LEFT\n")
    ada, bob = (json.loads(printed(course, name).partition("SEEN")[2]) for name in ("ada", "bob"))
    assert ada.pop("uid") != bob.pop("uid")
    assert (ada.pop("network") != bob.pop("network")) == bool(more)
    assert ("can use the network" in done.stderr) != bool(more)
    nothing = {"signalled": [], "inspected": [], "folders": [], "token": False}
    assert ada == bob == {"groups": [0], "others": 2, "loopback": True, **nothing}


@needs_bubblewrap
def test_the_limits_hold(course):
    configure(course, "c.Sandbox.separate_user = True; c.Sandbox.disk_mb = 8")
    configure(course, "c.Sandbox.memory_mb = 400; c.Sandbox.processes = 20")
    fill = "import tempfile, time\nfiles = [{} for n in range(20)]\n"
    fill += "for file in files:\n    file.write(bytes(1 << 20))\ntime.sleep(600)"
    greedy = GREEDY | {
        "files": (fill.format("open(f'/var/tmp/{n}', 'wb')"), "wrote more than 8 MB"),
        "deleted_files": (fill.format("tempfile.TemporaryFile()"), "wrote more than 8 MB"),
    }
    for student, (code, _) in greedy.items():
        edit(hand_in(course, student, RIGHT), add(code, before="double"))

    done = in_container(course, GRADE)

    for student, result in results(course).items():
        assert result.score == 6.5, done
        assert greedy[student][1] in result.notes[0]


@needs_bubblewrap
def test_an_open_course_is_refused_and_the_remedy_works(course):
    course.chmod(0o711)  # nobody can list it, but its files' names are known
    hand_in(course, "ada", RIGHT)
    exchange = "/usr/local/share/nbgrader/exchange"
    configure(course, f"c.Exchange.root = '/var{exchange}'; c.Sandbox.separate_user = True")
    remedy = f"chmod o-rwx /course /var{exchange}"

    script = f"mkdir -p /var{exchange}; {GRADE} || find feedback -type f; echo AGAIN; {remedy}"
    done = in_container(course, f"{script}; {GRADE}")

    assert done.stderr.count(f"  {remedy}\n") == 1
    assert ".html" not in done.stdout.partition("AGAIN")[0]
    assert results(course)["ada"].score == 6.5


@pytest.fixture
def open_folder():
    """A folder that anyone may enter, which pytest's aren't."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_of_a_clone_that_holds_python_all_the_rest_must_be_closed(open_folder):
    python = [open_folder / ".venv", open_folder / "helpers" / "ddplab"]
    for folder in (*python, open_folder / ".git"):
        folder.mkdir(parents=True)
    (open_folder / "nbgrader_config.py").touch(0o600)
    with separate_user() as user:
        with pytest.raises(CourseError, match=rf"chmod o-rwx {open_folder}/\.git$"):
            user.require_closed([], python)
        (open_folder / ".git").chmod(0o750)
        user.require_closed([], python)


def test_a_python_in_a_closed_folder_is_named(open_folder):
    (open_folder / "home" / "python").mkdir(parents=True)
    (open_folder / "home").chmod(0o700)
    with separate_user() as user, pytest.raises(CourseError, match="/home is closed to other"):
        user.require_python([open_folder / "home" / "python"], {})


def test_the_user_can_gain_no_rights():
    with separate_user() as user:
        command = user.wrap(["/bin/cat", "/proc/self/status"], own_network=False)
        status = subprocess.check_output(command, text=True, extra_groups=[4])
    fields = {name: rest for name, *rest in map(str.split, status.splitlines())}
    assert fields["Uid:"] == fields["Gid:"] == [str(user.uid)] * 4
    assert (fields["Groups:"], fields["NoNewPrivs:"]) == ([], ["1"])
    assert int(fields["CapPrm:"][0], 16) == 0


def test_an_id_that_is_in_use_is_never_taken(monkeypatch, open_folder):
    with separate_user() as first:
        monkeypatch.setattr(module, "SPARE_IDS", [first.uid])
        with pytest.raises(CourseError, match="is free"), separate_user():
            pass
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, user=first.uid) as other:
        with pytest.raises(CourseError, match="is free"), separate_user():
            pass
        assert other.poll() is None


def test_a_killed_grader_leaves_nothing():
    with separate_user() as user:
        left = Path(f"/var/tmp/ddpgrade-test-{user.uid}")
        work = f"setsid sleep 600 & touch {left}; echo started; wait"
        file = shlex.quote(run_as_user.__file__)
        script = f'"$0" {file} $$ {user.uid} shared /bin/sh -c "$1" & wait'
        with subprocess.Popen(["sh", "-c", script, sys.executable, work], stdout=-1) as grader:
            grader.stdout.readline()
            assert left.exists() and len(processes_of(user.uid)) == 2
            grader.kill()
            grader.wait()
            grader.stdout.read()  # it ends with the last process that could write to it
        assert not left.exists() and not processes_of(user.uid)


def test_only_root_can_use_it(course, monkeypatch):
    hand_in(course, "ada", RIGHT)
    monkeypatch.setattr(sandbox, "can_switch_user", lambda: False)
    done = ddpgrade(course, "grade", LESSON, "--separate-user")
    assert done.exit_code == 1 and "Only root" in done.stderr
