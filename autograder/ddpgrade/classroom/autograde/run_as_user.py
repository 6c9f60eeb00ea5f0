"""Run a command under a spare user id, and leave none of that id's processes or files behind.

    python run_as_user.py GRADERS_PID UID NETWORK COMMAND...     NETWORK is "own" or "shared"

This script stays root, so the command can't signal it, and it cleans up even if the grader is
killed. It imports nothing of ours, to start quickly.
"""

import contextlib
import ctypes
import os
import signal
import socket
import stat
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

# Neither useradd nor systemd gives these out, and a container with 65536 ids has them.
SPARE_IDS = range(60600, 61184)
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue", "/run/lock")
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CLONE_NEWNET_IPC_UTS = 0x40000000 | 0x08000000 | 0x04000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def shared_folders() -> list[str]:
    """The temporary folders, and those in them, that anyone may write to."""
    found, left = [], list({os.path.realpath(folder) for folder in _TEMPORARY})
    while left:
        with contextlib.suppress(OSError):
            info = os.lstat(folder := left.pop())
            if info.st_mode & stat.S_IXOTH and info.st_uid not in SPARE_IDS:
                if info.st_mode & stat.S_IWOTH:
                    found.append(folder)
                with os.scandir(folder) as entries:
                    left += [each.path for each in entries if each.is_dir(follow_symlinks=False)]
    return found


def files_of(uid: int, folders: Sequence[str]) -> Iterator[str]:
    """The files and folders of that user's that lie directly in `folders`."""
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_uid == uid:
                        yield entry.path


def processes_of(uid: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if uid in (process := psutil.Process(pid)).uids():
                found.append(process)
    return found


def clean_up(uid: int, folders: Sequence[str]) -> None:
    """Kill that user's processes, then remove its files in `folders` and its System V objects."""
    if uid not in SPARE_IDS:
        raise ValueError(f"{uid} may be somebody's user id")
    # The dead aren't reaped meanwhile, so a process that keeps forking runs into RLIMIT_NPROC.
    killed: set[psutil.Process] = set()
    while found := set(processes_of(uid)) - killed:
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        killed |= found

    # Unlike shutil.rmtree, rm copes with folders of any depth.
    while names := b"\0".join(map(os.fsencode, files_of(uid, folders))):
        if subprocess.run(["xargs", "-0", "rm", "-rf", "--"], input=names).returncode:
            break
    for kind, option in (("shm", "-m"), ("msg", "-q"), ("sem", "-s")):
        with contextlib.suppress(FileNotFoundError):
            header, *rows = map(str.split, Path("/proc/sysvipc", kind).read_text().splitlines())
            own = [row[1] for row in rows if row[header.index("cuid")] == str(uid)]
            if own:
                options = [word for number in own for word in (option, number)]
                subprocess.run(["ipcrm", *options], user=uid)


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*map(ctypes.c_ulong, arguments)):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _leave_the_network() -> None:
    import fcntl

    _call("unshare", _CLONE_NEWNET_IPC_UTS)
    socket.sethostname("localhost")  # gloo looks the name up
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def main() -> None:
    grader, uid, network, command = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]
    asked_to_end = []
    signal.signal(signal.SIGTERM, lambda *_: asked_to_end.append(True))
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if network == "own":
        _leave_the_network()
    child = subprocess.Popen(
        command,
        user=uid,
        group=uid,
        extra_groups=[],
        umask=0o077,
        close_fds=False,  # what the grader passed is for the command
        start_new_session=True,
    )
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        while not asked_to_end and os.getppid() == grader:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child.pid:
                sys.exit(os.waitstatus_to_exitcode(status))
            if not pid:
                signal.sigtimedwait([signal.SIGCHLD], 0.1)
    finally:
        clean_up(uid, [])
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        if os.getppid() != grader:  # otherwise the grader removes the files
            clean_up(uid, shared_folders())


if __name__ == "__main__":
    main()
