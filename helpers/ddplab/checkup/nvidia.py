"""This machine's GPUs, as nvidia-smi reports them. Nothing here changes a setting."""

import re
import shutil
import subprocess
from dataclasses import dataclass

_GPUS = "--query-gpu=index,uuid,compute_mode,mig.mode.current,driver_version,name"
_PROCESSES = "--query-compute-apps=gpu_uuid,pid,used_memory,process_name"
_CSV = "--format=csv,noheader,nounits"
_SECONDS = 20


class SmiFailed(Exception):
    """nvidia-smi is there, and gave no usable answer."""


@dataclass(frozen=True)
class Process:
    """A process that holds memory on a GPU."""

    pid: str
    mebibytes: str
    name: str


@dataclass(frozen=True)
class Gpu:
    """One GPU. `instances` are the UUIDs of its MIG devices."""

    index: int
    uuid: str
    name: str
    driver: str
    compute_mode: str
    mig: bool
    instances: tuple[str, ...]
    processes: tuple[Process, ...]


def survey() -> list[Gpu] | None:
    """This machine's GPUs, or None if it has no nvidia-smi."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    gpus = _ask(program, _GPUS, _CSV)
    return parse(gpus, _ask(program, _PROCESSES, _CSV), _ask(program, "-L")) if gpus else []


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SmiFailed(f"it gave no answer in {_SECONDS} seconds") from None
    except OSError as error:
        raise SmiFailed(error.strerror) from None
    said = (done.stdout + done.stderr).strip()
    if said.startswith("No devices were found"):  # as in a Slurm job that was granted none
        return ""
    if done.returncode:
        raise SmiFailed(said.partition("\n")[0] or f"it exited with code {done.returncode}")
    return done.stdout


def parse(gpus: str, processes: str, listing: str) -> list[Gpu]:
    running = _rows(processes, 4)
    # `nvidia-smi -L` indents each GPU's MIG devices beneath it.
    blocks = re.split(r"(?m)^(?=GPU \d)", listing)
    found = [
        Gpu(
            int(index),
            uuid,
            name,
            driver,
            mode,
            mig == "Enabled",
            tuple(re.findall(r"UUID: (MIG-[^)]+)", "".join(b for b in blocks if uuid in b))),
            tuple(Process(*rest) for owner, *rest in running if owner == uuid),
        )
        for index, uuid, mode, mig, driver, name in _rows(gpus, 6)
        if index.isdecimal()
    ]
    if not found:
        raise SmiFailed(f"its answer can't be read: {gpus.strip()[:100]!r}")
    return found


def _rows(text: str, width: int) -> list[list[str]]:
    """The CSV rows that have `width` fields. Only the last field may hold a comma."""
    rows = ([field.strip() for field in line.split(",", width - 1)] for line in text.splitlines())
    return [row for row in rows if len(row) == width]
