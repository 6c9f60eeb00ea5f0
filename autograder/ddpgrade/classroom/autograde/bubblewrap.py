"""Whether bubblewrap can run on this machine and, where it can't, the cause and its remedy."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

NAMESPACES = [
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--hostname", "localhost"),
    *("--die-with-parent", "--new-session"),
]
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_DEBIAN = "kernel.unprivileged_userns_clone"
_COUNTS = [f"user.max_{kind}_namespaces" for kind in ("user", "mnt", "pid", "net", "ipc", "uts")]
_CONTAINER = (
    "Start the container with --security-opt seccomp=unconfined --security-opt "
    "apparmor=unconfined --security-opt systempaths=unconfined (in Podman, the last is unmask=ALL)."
)


def program() -> str | None:
    """Where bwrap is. conda puts it beside Python, which isn't always on PATH."""
    folders = [*os.get_exec_path(), str(Path(sys.prefix, "bin")), os.defpath]
    return shutil.which("bwrap", path=os.pathsep.join(folders))


def unavailable() -> str | None:
    """Why bubblewrap can't be used here and what to do about it, or None if it can."""
    if sys.platform != "linux":
        return "bubblewrap needs Linux. Grade on a Linux machine, which may be a virtual one."
    if path := program():
        return _try(path)
    return "bwrap is not on PATH. Install bubblewrap 0.7 or newer, with apt or from conda-forge."


@functools.cache
def _try(path: str) -> str | None:
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--size", "4096", "--tmpfs", "/dev/shm"]
    command = [path, *NAMESPACES, *mounts, "--", sys.executable, "-S", "-c", ""]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"{path} can't be started: {error.strerror}."
    if not done.returncode:
        return None
    said = done.stderr.strip() or f"exit status {done.returncode}"
    return f"{explain(path, said, _settings())}\n{path} said: {said}"


def _settings() -> dict[str, str]:
    """The kernel's settings that can stop bubblewrap, and this process's seccomp mode."""
    found = {}
    for name in (_APPARMOR, _DEBIAN, *_COUNTS):
        with contextlib.suppress(OSError):
            found[name] = Path("/proc/sys", *name.split(".")).read_text().strip()
    with contextlib.suppress(OSError):
        found |= re.findall(r"(?m)^(Seccomp):\s*(\d)", Path("/proc/self/status").read_text())
    return found


def explain(path: str, said: str, settings: Mapping[str, str]) -> str:
    """The cause and its remedy, from the step at which bwrap failed and the kernel's settings.

    A container shows its host's settings, so a setting alone names no cause.
    """
    creating = re.search("(Creating|create)( a)? new namespace", said)
    refused = re.search("No permissions|Operation not permitted", said)
    if "Unknown option" in said:
        return f"{path} is older than 0.7. Put a newer one first on PATH: conda-forge has one."
    if "setuid mode" in said:
        return f"{path} is setuid, and so can't limit disk space. Put conda-forge's first on PATH."
    if creating and re.search("ENOSPC|No space left", said):
        if zero := [name for name in _COUNTS if settings.get(name) == "0"]:
            return f"{zero[0]} is 0. As root, on the host: sysctl -w {zero[0]}=10000"
        return "a limit on namespaces is reached. On the host, raise user.max_*_namespaces."
    if creating and refused and settings.get(_DEBIAN) == "0":
        return f"{_DEBIAN} is 0. As root, on the host: sysctl -w {_DEBIAN}=1"
    if refused and settings.get("Seccomp") == "2" and (creating or "pivot_root" in said):
        return f"a seccomp filter, as containers have, forbids making a sandbox. {_CONTAINER}"
    if "Can't mount proc" in said and refused:
        return f"Linux mounts no new /proc while parts of it are covered, as here. {_CONTAINER}"
    if "Failed to make / slave" in said:
        return f"mounting is forbidden, most likely by a container's security profile. {_CONTAINER}"
    if settings.get(_APPARMOR) == "1" and re.search("uid map|RTM_NEW|namespace.*denied", said):
        real = Path(path).resolve()
        return (
            "AppArmor restricts user namespaces, as Ubuntu does since 24.04. To allow them for "
            "bubblewrap alone, run:\n"
            f'  echo \'abi <abi/4.0>, profile ddpgrade-bwrap "{real}" flags=(unconfined) '
            "{ userns, }' | sudo tee /etc/apparmor.d/ddpgrade-bwrap\n"
            "  sudo apparmor_parser -r /etc/apparmor.d/ddpgrade-bwrap"
        )
    return "bubblewrap is installed, and fails for a reason that ddpgrade doesn't know."
