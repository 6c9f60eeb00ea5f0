"""A stand-in for Gradescope: its paths, in a container where root has Docker's usual rights.

It has no network. So its image starts with this Python's libraries, but without ddplab, and
`setup.sh` finds them installed.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from ddpgrade.classroom.autograde import bubblewrap, sandbox
from tests.classroom.autograde.test_separate_user import DOCKERS


class Gradescope:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "autograder"
        self.image, self.cgroup = folder / "image", folder / "cgroup"
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        own, libraries = self.image / "venv/lib" / python / "site-packages", self.image / "others"
        for each in (own, libraries, self.image / "venv/bin", self.cgroup):
            each.mkdir(parents=True)
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not path.name.lstrip("_").startswith(("ddplab", "ddpgrade")):
                (libraries / path.name).symlink_to(path)
        (own / "others.pth").write_text("/opt/ddpgrade/others\n")
        alembic = self.image / "venv/bin/alembic"  # nbgrader runs it to make a gradebook
        alembic.write_text('#!/bin/sh\nexec /opt/ddpgrade/venv/bin/python -m alembic "$@"\n')
        alembic.chmod(0o755)
        subprocess.run(["chmod", "-R", "a+rX", self.image], check=True)

    def upload(self, archive):
        """Start from a new container, with everything open to other users."""
        for each in (self.root, self.cgroup):
            shutil.rmtree(each, ignore_errors=True)
            each.mkdir()
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(self.root / "source")
        shutil.copy(self.root / "source" / "run_autograder", self.root)
        (self.root / "run_autograder").chmod(0o755)
        (self.root / "results").mkdir()
        (self.root / "submission_metadata.json").write_text('{"created_at": "2099-01-01T00:00Z"}')
        subprocess.run(["chmod", "-R", "a+rwX", self.root], check=True)

    def set_up(self):
        settings = [f"PYTHON={sys.executable}", "PIP_NO_INDEX=1"]
        return self.run("env", *settings, "bash", "source/setup.sh")

    def submit(self, folder, capabilities=DOCKERS):
        """The results of a folder of files."""
        shutil.rmtree(self.root / "submission", ignore_errors=True)
        shutil.copytree(folder, self.root / "submission")
        (self.root / "results" / "results.json").unlink(missing_ok=True)
        self.last = self.run("/autograder/run_autograder", capabilities=capabilities)
        return json.loads((self.root / "results" / "results.json").read_text())

    def run(self, *command, capabilities=DOCKERS):
        above = {folder for path in sandbox._shown() for folder in path.parents}
        above |= {Path("/opt"), Path("/sys"), Path("/sys/fs")}
        arguments = [
            *(bubblewrap.program(), "--unshare-pid", "--unshare-net", "--unshare-ipc"),
            *("--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"),
            *(word for name in capabilities for word in ("--cap-add", f"CAP_{name}")),
            *("--perms", "1777", "--tmpfs", "/tmp", "--perms", "1777", "--tmpfs", "/dev/shm"),
            *(word for folder in sorted(above) for word in ("--dir", folder)),
            *sandbox._mounts([]),
            *sandbox._identity(self.folder),
            *("--bind", self.image, "/opt/ddpgrade", "--bind", self.cgroup, "/sys/fs/cgroup"),
            *("--bind", self.root, "/autograder", "--chdir", "/autograder", "--clearenv"),
            *("--setenv", "PATH", "/usr/bin:/bin", "--setenv", "HOME", "/home", *command),
        ]
        return subprocess.run(arguments, capture_output=True, text=True)


def seen_by_student(results):
    """The text that Gradescope shows before grades are published."""
    assert results["stdout_visibility"] == "hidden"
    shown = [test for test in results["tests"] if test["visibility"] == "visible"]
    total = results["score"] if shown == results["tests"] else None
    return json.dumps([total, results["output"], shown, results["extra_data"]], ensure_ascii=False)


def scores(results):
    return {test["name"]: test["score"] for test in results["tests"] if "score" in test}
