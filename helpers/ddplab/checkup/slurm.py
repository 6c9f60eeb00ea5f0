"""What Slurm has granted on this node, from the variables that sbatch, salloc and srun set."""

import re
from collections.abc import Iterator, Mapping

from ddplab.analysis.words import counted
from ddplab.checkup.remark import Remark, Status

_SALLOC_SHELL = "4294967290"  # its SLURM_STEP_ID, where salloc opens it on one of the job's nodes


def examine(
    env: Mapping[str, str], installed: bool, visible_gpus: int, ranks: int | None
) -> Iterator[Remark]:
    bad: Status = "problem" if ranks else "caution"
    wanted = ranks or 2
    request = f"--nodes=1 --gpus-per-node={wanted} --cpus-per-task={2 * wanted}"
    job = env.get("SLURM_JOB_ID")
    if not job:
        if installed:
            text = "Slurm is installed and you are in no job, so this may be a login node."
            yield Remark(bad, "Slurm", text, f"Work in a job: `srun {request} --pty bash`.")
        return
    node = env.get("SLURMD_NODENAME")
    # A shell from salloc inherits the node and the grant of any job that salloc was called in.
    if not node or not _is_among(node, env.get("SLURM_JOB_NODELIST") or node):
        text = f"Job {job} is granted, but this shell isn't on one of its nodes."
        yield Remark(bad, "Slurm", text, "Step onto one with `srun --pty bash`.")
        return

    gpus, cores = _granted_gpus(env), _number(env, "SLURM_CPUS_ON_NODE")
    grant = counted(gpus, "GPU") + (f" and {counted(cores, 'CPU')}" if cores else "")
    # Under srun the numbers are the step's, which may have been given less than its job.
    holder = f"this step of job {job}" if _is_in_a_step(env) else f"job {job}"
    summary = f"{holder} has {grant} on {node}"
    if ranks and gpus < ranks:
        text = f"Too few for {counted(ranks, 'rank')}: {summary}."
        yield Remark("problem", "Slurm", text, f"Ask for `{request}`.")
    else:
        yield Remark("ok", "Slurm", summary)
    if visible_gpus > gpus:
        yield Remark(
            bad,
            "Slurm",
            f"You can see {counted(visible_gpus, 'GPU')} and were granted {gpus}. "
            "The others may be in someone else's job.",
            "Ask for the GPUs that you use, and leave CUDA_VISIBLE_DEVICES as Slurm sets it.",
        )
    elif visible_gpus < gpus:
        yield Remark(
            "caution",
            "Slurm",
            f"You were granted {counted(gpus, 'GPU')} and can see {visible_gpus}.",
            "Ask with `--gpus-per-node`, since `--gpus-per-task` hides the other tasks' GPUs, "
            "and leave CUDA_VISIBLE_DEVICES as Slurm sets it.",
        )
    if cores and cores < (ranks or gpus):
        text = f"{counted(ranks or gpus, 'rank')} would share {counted(cores, 'CPU')}."
        remedy = "Raise `--cpus-per-task`: one CPU for each rank, and one for each loader worker."
        yield Remark("caution", "Slurm", text, remedy)


def _is_in_a_step(env: Mapping[str, str]) -> bool:
    return env.get("SLURM_STEP_ID", _SALLOC_SHELL) != _SALLOC_SHELL


def _is_among(node: str, nodelist: str) -> bool:
    """Whether a list such as "login,gpu[01-03,07]" names this node."""
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        parts = re.split(r"\[([^\]]*)\]", entry)
        match = re.fullmatch(r"(\d+)".join(map(re.escape, parts[::2])), node)
        if match and all(map(_in_ranges, match.groups(), parts[1::2])):
            return True
    return False


def _in_ranges(digits: str, ranges: str) -> bool:
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return any(int(low) <= int(digits) <= int(high or low) for low, high in spans)


def _granted_gpus(env: Mapping[str, str]) -> int:
    # Older versions give only the lists of GPU numbers, a step's or else the job's.
    numbers = env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS") or ""
    return _number(env, "SLURM_GPUS_ON_NODE") or len([n for n in numbers.split(",") if n])


def _number(env: Mapping[str, str], name: str) -> int:
    return int(env[name]) if env.get(name, "").isdecimal() else 0
