"""The sandbox of a submission's kernel: its limits, and what it may see."""

import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from traitlets import Bool, Integer
from traitlets.config import Configurable

import ddpgrade
import ddplab
from ddpgrade.classroom.autograde.bubblewrap import NAMESPACES, program, unavailable
from ddpgrade.classroom.autograde.separate_user import (
    SeparateUser,
    can_have_own_network,
    can_switch_user,
    separate_user,
)
from ddpgrade.classroom.course import CourseError

MB = 1024 * 1024
# As the kernel sees them.
INBOX, SCRATCH = Path("/run/inbox"), Path("/run/scratch")

PACKAGES = [Path(package.__path__[0]) for package in (ddplab, ddpgrade)]
_SYSTEM = [
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system/cpu"),
    *("/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache", "/etc/localtime"),
]
_OFFER_TO_ROOT = (
    "Or, as you are root, run each submission as a separate unprivileged user: pass "
    "--separate-user to ddpgrade, or set c.Sandbox.separate_user = True in nbgrader_config.py."
)
_OFFER_TO_OTHERS = "Or grade as root with --separate-user, which needs no bubblewrap."
_LAST_RESORT = (
    "--no-sandbox, or c.Sandbox.enabled = False, runs students' code with all your rights. "
    "docs/isolation.md compares the three."
)


class Sandbox(Configurable):
    """The limits on a submission. nbgrader_config.py sets them: `c.Sandbox.memory_mb = 8192`."""

    enabled = Bool(True, help="Without it, submissions run with all your rights.").tag(config=True)
    separate_user = Bool(False, help="For root, in place of bubblewrap.").tag(config=True)
    seconds = Integer(1800, min=1, help="For the whole notebook.").tag(config=True)
    memory_mb = Integer(4096, min=1, help="For the kernel and its ranks together.").tag(config=True)
    processes = Integer(128, min=1, help="At one time.").tag(config=True)
    disk_mb = Integer(512, min=1, help="For its folder and /tmp, and for /dev/shm.").tag(
        config=True
    )
    output_kb = Integer(256, min=1, help="Kept of one cell's output.").tag(config=True)

    @property
    def uses_bubblewrap(self) -> bool:
        return self.enabled and not self.separate_user

    @property
    def uses_separate_user(self) -> bool:
        return self.enabled and self.separate_user

    def require(self) -> None:
        """Raise unless this machine can isolate submissions in the way that was chosen."""
        if self.uses_bubblewrap and (problem := unavailable()):
            offer = _OFFER_TO_ROOT if can_switch_user() else _OFFER_TO_OTHERS
            raise CourseError(f"Submissions can't be isolated: {problem}\n{offer}\n{_LAST_RESORT}")
        if self.uses_separate_user:
            if not can_switch_user():
                raise CourseError("Only root, on Linux, can run submissions as separate users.")
            with separate_user() as user:
                user.require_python(_python(), self.environment(Path("/nonexistent")))

    def warning(self) -> str | None:
        """What the instructor should know is left open."""
        if not self.enabled:
            return "Not isolated: students' code can read and change all that you can."
        if self.separate_user and can_switch_user() and not can_have_own_network():
            return "Students' code can use the network: this machine allows no network namespace."
        return None

    @contextlib.contextmanager
    def user(self, private: Sequence[Path]) -> Iterator[SeparateUser | None]:
        """The user for one run, if there is to be one. It is shown to reach nothing `private`."""
        if not self.uses_separate_user:
            yield None
            return
        with separate_user() as user:
            user.require_closed(private, _python())
            yield user

    def wrap(self, command: Sequence[str], inbox: Path, private: Sequence[Path]) -> list[str]:
        """`command`, able to see `inbox`, the system and Python, and nothing under `private`."""
        size = ["--size", str(self.disk_mb * MB)]
        return [
            *(program() or "bwrap", *NAMESPACES),
            *("--proc", "/proc", "--dev", "/dev"),
            *(*size, "--tmpfs", "/dev/shm", *size, "--tmpfs", "/tmp"),
            *("--dir", "/tmp/scratch", "--symlink", "/tmp/scratch", str(SCRATCH)),
            *_mounts(private),
            *("--bind", str(inbox), str(INBOX)),
            *_identity(inbox.parent),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--"),
            *command,
        ]

    def environment(self, temp: Path) -> dict[str, str]:
        """The kernel's environment variables. The instructor's may hold tokens, and stay out."""
        kept = ("LD_LIBRARY_PATH", "SYSTEMROOT")
        installed = {Path(folder) for folder in site.getsitepackages()}
        homes = [package.parent for package in PACKAGES] + _sites()
        return {name: os.environ[name] for name in kept if name in os.environ} | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.defpath]),
            "PYTHONPATH": os.pathsep.join(str(home) for home in homes if home not in installed),
            "HOME": str(temp),
            "TMPDIR": str(temp),
            "USER": "student",  # torch asks for it
            "LANG": "C.UTF-8",
            "NBGRADER_EXECUTION": "autograde",
            # The same answer must earn the same score on every run.
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }


def _sites() -> list[Path]:
    """Where packages are installed, which may be outside the environment: pip's --user, say."""
    return [path for path in map(Path, sys.path) if path.name in ("site-packages", "dist-packages")]


def _python() -> list[Path]:
    """Python's folders. An editable install's packages are named, and never the clone."""
    folders = [Path(sys.prefix), Path(sys.base_prefix), *_sites(), *PACKAGES]
    return [folder for folder in folders if folder.exists()]


def _shown() -> set[Path]:
    wanted = [*map(Path, _SYSTEM), *_python()]
    paths = {form for path in wanted if path.exists() for form in (path, path.resolve())}
    # A virtual environment's python is a chain of links, which may pass through anywhere.
    link = Path(sys.executable)
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        if not any(link.is_relative_to(path) for path in paths):
            paths.add(link)
    return paths


def _mounts(private: Sequence[Path]) -> Iterator[str]:
    """Bind what is shown, and cover what is private wherever it lies inside that."""
    shown = _shown()
    covered = set()
    for path in shown:
        for secret in (secret.resolve() for secret in private if secret.exists()):
            if secret == path.resolve():
                raise CourseError(f"{secret} holds both Python and the course. Keep them apart.")
            if secret.is_relative_to(path.resolve()):
                covered.add(path / secret.relative_to(path.resolve()))

    mounted: dict[Path, bool] = {}  # whether each is shown; parents come before their children
    for path in sorted(shown | covered):
        visible = next((mounted[above] for above in path.parents if above in mounted), False)
        if visible == (path in shown):
            continue
        mounted[path] = path in shown
        if path in shown:
            yield from ("--ro-bind", str(path), str(path))
        elif path.is_dir():
            yield from ("--tmpfs", str(path))
        else:
            yield from ("--ro-bind", os.devnull, str(path))
    for path, is_shown in mounted.items():
        if not is_shown and path.is_dir():
            yield from ("--remount-ro", str(path))


def _identity(folder: Path) -> Iterator[str]:
    """Made-up files for /etc: gloo looks up the host's name there, and torch the user's."""
    files = {
        "hosts": "127.0.0.1 localhost\n",
        "nsswitch.conf": "hosts: files\npasswd: files\n",
        "passwd": f"student:x:{os.getuid()}:{os.getgid()}::/tmp:/bin/sh\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
        yield from ("--ro-bind", str(folder / name), f"/etc/{name}")
