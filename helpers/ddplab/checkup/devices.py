"""Whether these GPUs can each take a rank. Pure functions of what was surveyed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ddplab.analysis.words import counted
from ddplab.checkup.nvidia import Gpu
from ddplab.checkup.remark import Remark, Status

VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class TorchBuild:
    """The installed PyTorch: its CUDA version, if any, whether it has NCCL, and its GPU count."""

    cuda: str | None
    nccl: bool
    count: int


def visible(gpus: Sequence[Gpu], setting: str | None) -> tuple[list[Gpu], str | None]:
    """The GPUs that CUDA offers under this setting, and what is wrong with it, if anything."""
    if setting is None:
        return list(gpus), None
    entries = [entry.strip() for entry in setting.split(",")]
    chosen: list[Gpu] = []
    for position, entry in enumerate(entries):
        matches = [gpu for gpu in gpus if _names(entry, gpu)]
        if len(matches) == 1:
            if entry in entries[:position]:
                return [], f"{entry!r} is listed twice, which hides every GPU"
            chosen += [gpu for gpu in matches if gpu not in chosen]
        elif not chosen and entry in ("", "-1"):
            return [], "it hides every GPU"
        elif any(entries[position:]):
            return chosen, f"{entry!r} names no GPU here, so CUDA ignores it and all that follow"
    return chosen, None


def _names(entry: str, gpu: Gpu) -> bool:
    if entry.startswith(("GPU-", "MIG-")):  # the start of a UUID is enough
        return any(uuid.startswith(entry) for uuid in (gpu.uuid, *gpu.instances))
    number = re.match(r"\+?\d+", entry)  # CUDA reads the digits and overlooks the rest
    return number is not None and int(number[0]) == gpu.index


def examine(
    gpus: Sequence[Gpu], torch: TorchBuild, env: Mapping[str, str], ranks: int | None, pid: int
) -> Iterator[Remark]:
    """Remarks on whatever keeps these GPUs from taking a rank each.

    The course needs no GPU, so an obstacle is a problem only to someone who names `ranks`.
    """
    bad: Status = "problem" if ranks else "caution"
    names = sorted({gpu.name for gpu in gpus})
    yield Remark("ok", "GPUs", f"{len(gpus)} ({', '.join(names)}), driver {gpus[0].driver}")

    usable, fault = visible(gpus, env.get(VARIABLE))
    if fault:
        numbers = ",".join(str(gpu.index) for gpu in gpus)
        remedy = f"Unset it, or choose from {numbers}, each at most once."
        if "SLURM_JOB_ID" in env:
            remedy = "Slurm sets it for the job: remove any line of yours that changes it."
        yield Remark(bad, VARIABLE, f"It is {env[VARIABLE]!r}: {fault}.", remedy)
    elif VARIABLE in env:
        yield Remark("ok", VARIABLE, f"{env[VARIABLE]} leaves {counted(len(usable), 'GPU')}")
    if len(names) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        text = "The models differ, so CUDA may number them differently from nvidia-smi."
        yield Remark("caution", "GPUs", text, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID.")

    yield from _build(torch, gpus[0].driver, len(usable), bad)
    yield _count(len(usable), ranks)
    for gpu in usable:
        yield from _sharing(gpu, bad, pid)


def _build(torch: TorchBuild, driver: str, usable: int, bad: Status) -> Iterator[Remark]:
    if torch.cuda is None:
        remedy = "To use them, install a CUDA build from pytorch.org/get-started."
        yield Remark(bad, "PyTorch", "This is a CPU build, which can't use the GPUs.", remedy)
    elif not torch.nccl:
        remedy = "Use Linux, or WSL 2 on Windows."
        yield Remark(bad, "PyTorch", "This build has CUDA but no NCCL.", remedy)
    elif usable and not torch.count:
        yield Remark(
            bad,
            "PyTorch",
            f"It was built for CUDA {torch.cuda}, and can't use any GPU under driver {driver}.",
            "Install a build for a CUDA version no newer than the one at the top of "
            "`nvidia-smi`, or have the driver updated.",
        )


def _count(usable: int, ranks: int | None) -> Remark:
    have = counted(usable, "visible GPU")
    if ranks is None:
        return Remark("note", "Ranks", f"{have}; NCCL takes one rank on each")
    if usable >= ranks:
        return Remark("ok", "Ranks", f"{have} for {counted(ranks, 'rank')}")
    fewer = f"Start {counted(usable, 'rank')}, get more GPUs" if usable else "Get a GPU"
    text = f"{have} for {counted(ranks, 'rank')}, and NCCL refuses two ranks on one GPU."
    return Remark("problem", "Ranks", text, f"{fewer}, or use gloo on the CPU.")


def _sharing(gpu: Gpu, bad: Status, pid: int) -> Iterator[Remark]:
    topic = f"GPU {gpu.index}"
    if gpu.mig:
        yield Remark(
            bad,
            topic,
            f"It is in MIG mode, with {counted(len(gpu.instances), 'instance')}, "
            "and NVIDIA doesn't support NCCL on MIG.",
            "Ask for whole GPUs, or use gloo.",
        )
    # Under MPS one server holds the GPU for all its clients, usually in exclusive mode.
    holders = [p for p in gpu.processes if "nvidia-cuda-mps" not in p.name]
    mps = len(holders) < len(gpu.processes)
    exclusive = gpu.compute_mode.startswith("Exclusive") and not mps
    if gpu.compute_mode == "Prohibited":
        remedy = f"Use another, or ask an administrator for `nvidia-smi -i {gpu.index} -c DEFAULT`."
        yield Remark(bad, topic, "Its compute mode is Prohibited: nothing can run on it.", remedy)
    elif exclusive:
        yield Remark(
            "caution",
            topic,
            f"Its compute mode is {gpu.compute_mode}: a second process that touches it fails.",
            "Call `torch.cuda.set_device(local_rank)` first in each rank, load checkpoints with "
            "`map_location`, and keep the notebook itself off the GPU.",
        )
    for process in holders:
        if process.pid == str(pid):
            who, remedy = "This kernel", "Restart it, and use CUDA only inside the ranks."
        else:
            who = f"Process {process.pid} ({process.name})"
            remedy = f"End it if it is yours, or leave this GPU out of {VARIABLE}."
        amount = f"{process.mebibytes} MiB" if process.mebibytes.isdecimal() else "memory"
        text = f"{who} holds {amount} on it{', which shuts the ranks out' * exclusive}."
        yield Remark(bad if exclusive else "caution", topic, text, remedy)
