"""In a rank: how files come to be in the job's folder.

Python's audit events show opens, renames and removals. `torch.save` opens its file in C++, unseen,
so contents are noted too: whatever was never renamed into place was written there.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Version = tuple[str, str]  # a file's name, and a digest of its contents


@dataclass
class Writes:
    """What one rank did to the files at the top of the folder, and what it saw there."""

    opened: set[str] = field(default_factory=set)  # for writing
    removed: set[str] = field(default_factory=set)
    renamed: set[Version] = field(default_factory=set)  # the new name, and what was in the draft
    from_elsewhere: set[str] = field(default_factory=set)  # the draft was outside the folder
    seen: set[Version] = field(default_factory=set)


def versions(folder: Path) -> set[Version]:
    files = (path for path in folder.glob("*") if path.is_file() and not path.is_symlink())
    return {(path.name, digest) for path in files if (digest := _digest(path))}


def _digest(path: Path) -> str:
    """Empty for an empty file, such as a lock, and for a draft that has just been renamed."""
    with contextlib.suppress(OSError):
        if content := path.read_bytes():
            return hashlib.sha256(content).hexdigest()
    return ""


class FolderWatch:
    def __init__(self, folder: Path, writes: Writes, before_write: Callable[[str], None]) -> None:
        self._folder, self._writes, self._before_write = folder.resolve(), writes, before_write
        sys.addaudithook(self._audit)
        os.replace, os.rename = _forgiving(os.replace), _forgiving(os.rename)

    def look(self) -> None:
        self._writes.seen |= versions(self._folder)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            if name := self._name(args[0]):
                self._before_write(name)
                self._writes.opened.add(name)
        elif event == "os.rename" and (name := self._name(args[1])):
            self._before_write(name)
            draft = Path(os.fsdecode(args[0]))
            self._writes.renamed.add((name, _digest(draft)))
            if not draft.parent.resolve().is_relative_to(self._folder):
                self._writes.from_elsewhere.add(name)
        elif event == "os.remove" and (name := self._name(args[0])) and os.path.exists(args[0]):
            self._writes.removed.add(name)

    def _name(self, target: Any) -> str | None:
        if isinstance(target, int):  # a file that is open already
            return None
        path = Path(os.fsdecode(target))
        return path.name if path.parent.resolve() == self._folder else None


def _forgiving(rename: Callable[..., None]) -> Callable[..., None]:
    """Ranks that share one draft crash only when they happen to meet, and a grade can't hang on it.

    The attempt is on record, and costs the requirement that is about files.
    """

    def forgiving(draft: Any, target: Any, **options: Any) -> None:
        try:
            rename(draft, target, **options)
        except FileNotFoundError:
            if not os.path.exists(target):
                raise

    return forgiving
