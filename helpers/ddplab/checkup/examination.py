"""The doctor's examinations in order, and their result as text and as HTML."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddplab.analysis.words import counted, text_table
from ddplab.checkup import devices, machine, nvidia, slurm, software
from ddplab.checkup.remark import Remark
from ddplab.display import Tone
from ddplab.display.markup import card, prose, table, unbroken
from ddplab.launcher.arguments import MAX_WORLD_SIZE


@dataclass(frozen=True)
class Checkup:
    """Everything that the doctor found."""

    remarks: tuple[Remark, ...]

    def count(self, status: str) -> int:
        return sum(remark.status == status for remark in self.remarks)

    @property
    def summary(self) -> str:
        problems, cautions = self.count("problem"), self.count("caution")
        verdict = f"{counted(problems, 'problem')} to mend" if problems else "This machine is ready"
        return f"{verdict}, with {counted(cautions, 'caution')}." if cautions else f"{verdict}."

    def text(self) -> str:
        rows = []
        for remark in self.remarks:
            first, *more = [*remark.text.splitlines(), *remark.remedy.splitlines()]
            rows += [
                (f"{remark.status:7}", remark.topic, first),
                *(("", "", line) for line in more),
            ]
        return f"{text_table(rows)}\n\n{self.summary}"

    def html(self) -> str:
        rows = [
            (
                f"<b>{remark.status}</b>" if remark.remedy else remark.status,
                unbroken(remark.topic),
                "<br>".join(map(prose, f"{remark.text}\n{remark.remedy}".strip().splitlines())),
            )
            for remark in self.remarks
        ]
        tone: Tone = "caution" if self.count("caution") else "pass"
        body = f"<b>{self.summary}</b>{table(rows, 'font-size:14px')}"
        return card("fail" if self.count("problem") else tone, body)


def examine(ranks: int | None = None) -> Checkup:
    """Run every examination. With `ranks`, also test that so many ranks can each have a GPU."""
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise ValueError(f"ranks must be a whole number, 1 or more, not {ranks!r}.")
    steps: dict[str, Callable[[], Iterator[Remark]]] = {
        "Versions": software.versions,
        "Machine": machine.resources,
        "Backends": machine.backends,
        "All-reduce": machine.all_reduce,
        "Kernel": software.kernel,
        "Extensions": software.extensions,
        "GPUs": lambda: gpus(ranks),
    }
    remarks: list[Remark] = []
    for topic, step in steps.items():
        try:
            remarks += step()
        except Exception as error:  # a broken installation is what the doctor is called for
            text = f"This can't be examined: {type(error).__name__}: {error}"
            remedy = "Mend the file or reinstall the package that it names, or install afresh."
            remarks.append(Remark("problem", topic, text, remedy))
    return Checkup(tuple(remarks))


def gpus(ranks: int | None) -> Iterator[Remark]:
    """Remarks on the GPUs and on Slurm's grant and, with `ranks`, on an all-reduce over NCCL."""
    remarks = []
    try:
        found = nvidia.survey() or []
    except nvidia.SmiFailed as error:
        found = []
        remedy = "Reboot if the driver was just updated; otherwise have it reinstalled."
        text = f"nvidia-smi failed: {error}"
        remarks.append(Remark("problem" if ranks else "caution", "GPUs", text, remedy))
    if found:
        remarks += devices.examine(found, _torch_build(), os.environ, ranks, os.getpid())
    elif ranks and not remarks:
        remedy = "Use a machine with one and its driver; start a container with `--gpus all`."
        text = f"No NVIDIA GPU was found for {counted(ranks, 'rank')}."
        remarks.append(Remark("problem", "GPUs", text, remedy))
    elif not remarks:
        remarks.append(Remark("note", "GPUs", "no NVIDIA GPU was found; the course needs none"))

    usable, _ = devices.visible(found, os.environ.get(devices.VARIABLE))
    remarks += slurm.examine(os.environ, bool(shutil.which("sbatch")), len(usable), ranks)
    yield from remarks
    # GPUs are often shared, so they are used only on request, and only if they are the user's.
    if ranks and not any(remark.status == "problem" for remark in remarks):
        yield from machine.all_reduce("nccl", min(ranks, MAX_WORLD_SIZE))


def _torch_build() -> devices.TorchBuild:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return devices.TorchBuild(torch.version.cuda, torch.distributed.is_nccl_available(), count)
