"""Replacing a file or a folder so that no reader, and no crash, finds it half written."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import TypeVar

_Name = TypeVar("_Name", bound=PurePath)
_DRAFT_SUFFIX = ".tmp"


def replace_file(path: Path, content: bytes) -> None:
    """Write the file, and the folders above it. A reader finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}{_DRAFT_SUFFIX}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_folder(folder: Path, files: Mapping[_Name, bytes], backup: Path | None = None) -> None:
    """Make `folder` hold just these files, by relative path. See `replacing` for `backup`."""
    with replacing(folder, backup) as draft:
        draft.mkdir()
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)


@contextmanager
def replacing(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to build a file or folder, which then takes the place of `path`.

    What was at `path` moves to `backup`, or is deleted. After an error it is still at `path`.
    The swap takes two renames, so a kill between them leaves nothing at `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(_DRAFT_SUFFIX, f".{path.name}.", path.parent) as scratch:
        draft, old = Path(scratch, "new", path.name), backup or Path(scratch, "old")
        draft.parent.mkdir()
        yield draft
        try:
            if os.path.lexists(path):
                old.parent.mkdir(parents=True, exist_ok=True)
                path.rename(old)
            draft.rename(path)
        finally:
            if os.path.lexists(old) and not os.path.lexists(path):
                old.rename(path)


def remove_drafts(folder: Path) -> None:
    """Delete what a killed `replace_folder` left beside `folder`."""
    for draft in folder.parent.glob(f".{glob.escape(folder.name)}.*{_DRAFT_SUFFIX}"):
        shutil.rmtree(draft, ignore_errors=True)
