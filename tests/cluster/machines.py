"""Pretended machines, each with its own network, host name, /run and process ids.

They can reach each other and nothing else, so stock torchrun and Slurm may listen where they like.
The namespaces have no names. Each ends with its first process, which ends with the test's.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.shutdown.sitecustomize import STRICT

ADDRESSES = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}  # a range reserved for examples
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
PATIENCE = 300  # seconds, for a loaded machine

_NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]
_BOOT = """
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs -o mode=755 tmpfs /run
ip link set lo up
echo up
read -r _
"""


def require(*programs):
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("needs root on Linux, to make network namespaces")
    needed = ["ip", "ss", "unshare", "nsenter", *programs]
    if missing := [name for name in needed if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: see docs/clusters.md")
    trial = subprocess.run(
        ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"],
        env={"PATH": PATH},
        capture_output=True,
        text=True,
    )
    if trial.returncode:
        pytest.skip(f"root may not make namespaces here: {trial.stderr.strip()}")


class Machine:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        # Nothing is inherited: the tests may themselves be running in a real Slurm job.
        self.env = {"PATH": PATH, "HOME": str(folder), "TMPDIR": "/run", "OMP_NUM_THREADS": "1"}
        self.env |= STRICT
        self._started = []
        boot = ["bash", "-ec", _BOOT, "boot", name, folder / "hosts"]
        self._holder = psutil.Popen(
            ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc", *boot],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._holder.stdout.readline() == b"up\n"
        (self.init,) = self._holder.children()

    def start(self, *command, cwd=None, env=(), log=None):
        """Its output goes to the file `log`, or else to a pipe."""
        enter = ["nsenter", f"--target={self.init.pid}", *_NAMESPACES]
        with open(log, "w") if log else contextlib.nullcontext(subprocess.PIPE) as output:
            process = subprocess.Popen(
                [*enter, "env", f"--chdir={cwd or self.folder}", *map(str, command)],
                env=self.env | dict(env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
            )
        self._started.append(process)
        return process

    def run(self, *command, **options):
        return finish(self.start(*command, **options))

    def switch_off(self):
        # When a namespace's first process dies, the kernel kills all the others in it.
        self.init.kill()
        for process in [*self._started, self._holder]:
            with process:
                process.wait(PATIENCE)


def finish(process, succeeds=True):
    output, _ = process.communicate(timeout=PATIENCE)
    assert (process.returncode == 0) == succeeds, output
    return output


@contextlib.contextmanager
def two_machines(folder):
    """node-a and node-b, joined by a cable. Both see `folder`, as they would shared storage."""
    hosts = {"localhost": "127.0.0.1", **ADDRESSES}
    (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
    with contextlib.ExitStack() as stack:
        machines = []
        for name in ADDRESSES:
            machines.append(Machine(name, folder))
            stack.callback(machines[-1].switch_off)
        ends = [["name", "eth0", "netns", str(machine.init.pid)] for machine in machines]
        cable = ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]]
        subprocess.run(cable, env={"PATH": PATH}, check=True)
        for machine in machines:
            machine.run("ip", "address", "add", f"{ADDRESSES[machine.name]}/24", "dev", "eth0")
            machine.run("ip", "link", "set", "eth0", "up")
        yield machines
