"""Where bubblewrap can't run, the message names the true cause."""

import os
import platform
import struct
import subprocess
import sys

import pytest

from ddpgrade.classroom.autograde import bubblewrap
from tests.classroom.autograde.needs import needs_bubblewrap
from tests.classroom.tiny_course import REPOSITORY

ASK = [sys.executable, "-c", f"import {bubblewrap.__name__} as b; print(b.unavailable())"]
UBUNTU = {"kernel.apparmor_restrict_unprivileged_userns": "1", "Seccomp": "0"}
DOCKER_ON_UBUNTU = UBUNTU | {"Seccomp": "2"}
NO_PERMISSIONS = "bwrap: No permissions to create new namespace, likely because the kernel does not"


def asked_inside(*options, before=(), **popen):
    """What `unavailable` says in a sandbox that is made with these options."""
    outer = [bubblewrap.program(), "--unshare-user", "--dev-bind", "/", "/", *options, "--"]
    done = subprocess.run([*outer, *before, *ASK], capture_output=True, text=True, **popen)
    assert done.returncode == 0, done.stderr
    assert "Install" not in done.stdout
    return done.stdout


@needs_bubblewrap
@pytest.mark.slow
def test_no_user_namespaces():
    # The limit belongs to the new user namespace, and ends with it.
    lower = ["sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"]
    said = asked_inside("--uid", "0", "--cap-add", "ALL", before=lower)
    assert "sysctl -w user.max_user_namespaces=" in said


@needs_bubblewrap
@pytest.mark.slow
def test_a_seccomp_filter_like_dockers(tmp_path):
    clone = {"x86_64": 56, "aarch64": 220}[platform.machine()]
    steps = [
        (0x20, 0, 0, 0),  # the system call's number
        (0x15, 0, 3, clone),
        (0x20, 0, 0, 16),  # its flags
        (0x45, 0, 1, 0x10000000),  # CLONE_NEWUSER
        (0x06, 0, 0, 0x00050001),  # EPERM
        (0x06, 0, 0, 0x7FFF0000),  # allow
    ]
    (tmp_path / "filter").write_bytes(b"".join(struct.pack("HBBI", *step) for step in steps))
    with open(tmp_path / "filter") as file:
        said = asked_inside("--seccomp", str(file.fileno()), pass_fds=[file.fileno()])
    assert said.startswith("a seccomp filter") and "seccomp=unconfined" in said


@needs_bubblewrap
@pytest.mark.slow
def test_a_proc_that_is_partly_covered():
    said = asked_inside("--ro-bind", os.devnull, "/proc/version", "--cap-add", "ALL")
    assert said.startswith("Linux mounts no new /proc") and "systempaths=unconfined" in said


def test_a_bwrap_that_is_too_old(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: Unknown option --size' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bubblewrap.unavailable().startswith(f"{tmp_path}/bwrap is older than 0.7")


@pytest.mark.parametrize(
    ("said", "settings", "cause"),
    [
        ("bwrap: setting up uid map: Permission denied", UBUNTU, "AppArmor restricts"),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", UBUNTU, "AppArmor"),
        (NO_PERMISSIONS, DOCKER_ON_UBUNTU, "a seccomp filter"),
        (
            "bwrap: Creating new namespace failed: Operation not permitted",
            DOCKER_ON_UBUNTU,
            "a sec",
        ),
        ("bwrap: Failed to make / slave: Permission denied", UBUNTU, "mounting is forbidden"),
        (NO_PERMISSIONS, {"kernel.unprivileged_userns_clone": "0"}, "kernel.unprivileged_userns"),
        ("bwrap: setting up uid map: Permission denied", {}, "bubblewrap is installed"),
        ("bwrap: something new", DOCKER_ON_UBUNTU, "bubblewrap is installed"),
    ],
)
def test_messages_from_other_machines(said, settings, cause):
    assert bubblewrap.explain("/usr/bin/bwrap", said, settings).startswith(cause)


@pytest.mark.slow
@pytest.mark.parametrize(("no_skips", "outcome"), [("", "1 skipped"), ("1", "1 failed")])
def test_without_bubblewrap_the_isolation_tests_fail_in_ci(tmp_path, no_skips, outcome):
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    test = "tests/classroom/autograde/test_isolation.py"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test, "-k", "sees_only"],
        cwd=REPOSITORY,
        env=os.environ | {"PATH": path, "DDPLAB_NO_SKIPS": no_skips, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert outcome in done.stdout
