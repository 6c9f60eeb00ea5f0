"""Isolation without bubblewrap, for root: a user id of its own for each running submission."""

import contextlib
import ctypes
import errno
import functools
import os
import random
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import psutil

from ddpgrade.classroom.autograde import run_as_user
from ddpgrade.classroom.autograde.run_as_user import SPARE_IDS, files_of, processes_of
from ddpgrade.classroom.course import CONFIG_FILE, CourseError

_LOCKS = Path("/run/ddpgrade")
_BLOCK = 4096  # the least that a file counts for


@dataclass(frozen=True)
class SeparateUser:
    """A user id, and a group id of the same number, that nothing else on the machine has."""

    uid: int
    folders: Sequence[str]  # the temporary ones that it can write to

    def wrap(self, command: Sequence[str], *, own_network: bool) -> list[str]:
        """`command`, to be started by root and run by this user."""
        options = [str(os.getpid()), str(self.uid), "own" if own_network else "shared"]
        return [sys.executable, "-P", "-s", run_as_user.__file__, *options, *command]

    def give(self, folder: Path) -> None:
        """Make this user the owner of a folder that only root could write to."""
        for path in [*folder.rglob("*"), folder]:
            os.chown(path, self.uid, self.uid)

    def require_python(self, python: Collection[Path], environment: Mapping[str, str]) -> None:
        """Raise unless this user can run our Python, whose files and folders are `python`."""
        on_the_way = {each for path in python for each in (path, *path.parents)}
        closed = sorted(on_the_way - self._passing('[ -x "$p" ]', on_the_way))
        if closed:
            raise CourseError(
                f"A separate user can't run {sys.executable}, as {closed[0]} is closed to other "
                "users. Install Python and its environment where anyone may read them, as in /opt."
            )
        done = self._run([sys.executable, "-P", "-c", "import ddpgrade, ddplab"], environment)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise CourseError(f"A separate user can't run {sys.executable}: {said}")
        if writable := self._passing('[ -w "$p" ] && [ ! -k "$p" ]', on_the_way):
            raise CourseError(f"A separate user could change Python. Run: {_chmod('w', writable)}")

    def require_closed(self, private: Iterable[Path], python: Collection[Path]) -> None:
        """Raise if this user can read, write or enter anything private, Python excepted."""
        real = {path.resolve() for path in python}
        # An editable install's clone has the masters too, even if the course is elsewhere.
        clones = {up for path in real for up in path.parents if (up / CONFIG_FILE).is_file()}
        paths = {part for path in {*private, *clones} for part in _without(path.resolve(), real)}
        if reached := self._passing('[ -r "$p" ] || [ -w "$p" ] || [ -x "$p" ]', paths):
            outermost = {path for path in reached if reached.isdisjoint(path.parents)}
            raise CourseError(
                "A submission that runs as a separate user could reach the course's files or the "
                "exchange. Close them to other users (students then need a group to reach the "
                f"exchange):\n  {_chmod('rwx', outermost)}"
            )

    @contextlib.contextmanager
    def reading_proc(self) -> Iterator[None]:
        """Have this thread open files as this user.

        In a container, root may not read the memory map or the open files of another's process.
        """
        libc = ctypes.CDLL(None)
        libc.setfsgid(self.uid)
        libc.setfsuid(self.uid)
        try:
            yield
        finally:
            libc.setfsuid(os.geteuid())
            libc.setfsgid(os.getegid())

    def fills(self, limit: int, processes: Sequence[psutil.Process]) -> bool:
        """Whether this user's files take more than `limit` bytes of any one file system."""
        used, seen = Counter[int](), set()
        try:
            for info in self._files(processes):
                size = 0 if (info.st_dev, info.st_ino) in seen else info.st_blocks * 512
                seen.add((info.st_dev, info.st_ino))
                used[info.st_dev] += max(size, _BLOCK)
                if used[info.st_dev] > limit:
                    return True
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return True  # folders too deep to be measured
        return False

    def _files(self, processes: Sequence[psutil.Process]) -> Iterator[os.stat_result]:
        """Its files, with those that are deleted and still open."""
        deleted = []
        with self.reading_proc():
            for folder in (f"/proc/{process.pid}/fd" for process in processes):
                with contextlib.suppress(OSError):
                    for name in os.listdir(folder):
                        with contextlib.suppress(OSError):
                            info = os.stat(f"{folder}/{name}")
                            if info.st_uid == self.uid and not info.st_nlink:
                                deleted.append(info)
        yield from deleted
        left = list(files_of(self.uid, self.folders))
        while left:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield os.lstat(path := left.pop())
                if not os.path.islink(path):
                    left += [f"{path}/{name}" for name in os.listdir(path)]

    def _passing(self, test: str, paths: Iterable[Path]) -> set[Path]:
        """The paths for which a shell's test of `$p` holds, when this user runs it."""
        script = f'for p; do if {test}; then printf "%s\\0" "$p"; fi; done'
        done = self._run(["/bin/sh", "-c", script, "sh", *map(str, paths)], {})
        done.check_returncode()
        return {Path(os.fsdecode(name)) for name in done.stdout.split(b"\0") if name}

    def _run(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                command,
                user=self.uid,
                group=self.uid,
                extra_groups=[],
                cwd="/",
                env=environment,
                capture_output=True,
            )
        except OSError as error:
            raise CourseError(
                f"Root can't start {command[0]} as user {self.uid} here ({error.strerror}). A "
                "container needs 65536 user ids, and the capabilities that Docker gives by default."
            ) from None


def can_switch_user() -> bool:
    return sys.platform == "linux" and os.geteuid() == 0


@contextlib.contextmanager
def separate_user() -> Iterator[SeparateUser]:
    """A user for one run. Its processes and temporary files are gone afterwards."""
    import grp
    import pwd

    def has_account(number: int) -> bool:
        for find in (pwd.getpwuid, grp.getgrgid):
            with contextlib.suppress(KeyError):
                return bool(find(number))
        return False

    try:
        _LOCKS.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CourseError(f"A separate user needs {_LOCKS}: {error.strerror}.") from None
    folders = run_as_user.shared_folders()
    for uid in random.SystemRandom().sample(SPARE_IDS, len(SPARE_IDS)):
        try:
            lock = filelock.FileLock(_LOCKS / f"{uid}.lock").acquire(blocking=False)
        except filelock.Timeout:
            continue
        with lock:
            if has_account(uid) or processes_of(uid) or any(files_of(uid, folders)):
                continue
            try:
                yield SeparateUser(uid, folders)
            finally:
                run_as_user.clean_up(uid, folders)
            return
    raise CourseError(f"No user id from {SPARE_IDS[0]} to {SPARE_IDS[-1]} is free.")


@functools.cache
def can_have_own_network() -> bool:
    """Whether root may make a network namespace, which most containers forbid."""
    with separate_user() as user:
        command = user.wrap(["/bin/sh", "-c", ""], own_network=True)
        return not subprocess.run(command, capture_output=True).returncode


def _without(path: Path, python: Collection[Path]) -> Iterator[Path]:
    """`path` or, if some of Python lies in it, everything else in it."""
    if path in python:
        raise CourseError(f"{path} holds both Python and the course. Keep them apart.")
    if not any(each.is_relative_to(path) for each in python):
        yield path
        return
    for child in path.iterdir():
        real = child.resolve()
        if not any(real.is_relative_to(each) for each in python):
            yield from [real] if child.is_symlink() else _without(child, python)


def _chmod(rights: str, paths: Iterable[Path]) -> str:
    return shlex.join(["chmod", f"o-{rights}", *map(str, sorted(paths))])
