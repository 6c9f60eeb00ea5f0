"""Copying a check's temporary folder to the ranks and back, as names and contents.

The judge opens no file that a rank can touch, so no link or pipe of a student's can mislead it.
"""

import os
import secrets
import shutil
from pathlib import Path, PurePosixPath

Contents = dict[str, bytes | None]  # by relative path; None for a folder


def new_folder() -> Path:
    """A path for either side's folder. All have one length, and every sandbox can make them."""
    return Path("/tmp", f"ddpgrade-check-{secrets.token_hex(8)}")


def read_folder(folder: Path) -> Contents:
    contents: Contents = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        for path in (Path(parent, name) for name in folders + names):
            if path.is_dir() or path.is_file():
                name = path.relative_to(folder).as_posix()
                contents[name] = None if path.is_dir() else path.read_bytes()
    return contents


def write_folder(folder: Path, contents: Contents) -> None:
    """Make the folder hold just these contents. What is right already isn't touched."""
    for name in map(PurePosixPath, contents):
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"{name} is outside the folder.")
    folder.mkdir(parents=True, exist_ok=True)
    present = read_folder(folder)
    for old in sorted(present, reverse=True):
        if old not in contents or (contents[old] is None) != (present[old] is None):
            path = folder / old
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    for new, content in sorted(contents.items()):
        if content is None:
            (folder / new).mkdir(exist_ok=True)
        elif present.get(new) != content:
            (folder / new).write_bytes(content)
