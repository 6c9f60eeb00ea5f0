"""Write a file or folder so that a reader, or a crash, finds either the old one or the new."""

import ctypes
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ddplab.course import atomic

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.replace(path, content)


def replace_folder(folder: Path, files: Mapping[Path, bytes]) -> None:
    new, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        new.mkdir(parents=True)
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        if not _exchange(new, folder):
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    call = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b))
    return call is not None and call(*paths, _RENAME_EXCHANGE) == 0
