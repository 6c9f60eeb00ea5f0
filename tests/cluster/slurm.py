"""A real Slurm on the pretended machines. Its GPUs are device files with nothing behind them."""

import os

from tests.cluster.machines import PATIENCE
from tests.waiting import wait_until

PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch", "srun", "salloc", "scontrol", "sinfo"]

# No plugin here uses cgroups, which the namespaces would share with the real machine.
_CONFIG = """\
ClusterName=test
SlurmctldHost=node-a
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=node-a,node-b CPUs=16 RealMemory=64000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_PREPARE = """
mkdir /run/munge /run/slurmctld /run/slurmd
install -m 600 munge.key /run/munge/key
for n in 0 1 2 3; do mknod /run/gpu$n c 1 3; done
"""
_MUNGED = ["munged", "--foreground", "--key-file=/run/munge/key", "--seed-file=/run/munge/seed"]


def start_slurm(machines):
    """The daemons end when their machines are switched off."""
    head, folder = machines[0], machines[0].folder
    (folder / "slurm.conf").write_text(_CONFIG)
    (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-3]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    daemons = []

    def start(machine, *command):
        daemons.append(machine.start(*command, log=folder / f"{machine.name}-{command[0]}.log"))

    def logs():
        return "\n".join(f"{log.name}:\n{log.read_text()}" for log in folder.glob("*.log"))

    def prints(machine, command, expected):
        assert all(daemon.poll() is None for daemon in daemons), logs()
        return machine.run("sh", "-c", f"{command} || true").split() == expected

    for machine in machines:
        machine.env["SLURM_CONF"] = str(folder / "slurm.conf")
        machine.run("sh", "-ec", _PREPARE)
        start(machine, *_MUNGED)
    listening = "test -S /run/munge/munge.socket.2 && echo yes"
    wait_until(
        lambda: all(prints(machine, listening, ["yes"]) for machine in machines), logs, PATIENCE
    )
    start(head, "slurmctld", "-D")
    for machine in machines:
        start(machine, "slurmd", "-D")
    wait_until(lambda: prints(head, "sinfo --noheader --Node -o %T", ["idle"] * 2), logs, PATIENCE)
