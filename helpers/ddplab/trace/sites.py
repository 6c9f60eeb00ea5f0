"""Finding the user's own lines in a stack, and naming them as the user knows them."""

import linecache
import os
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ddplab.trace.events import SourceLine

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

# The file name of a function of ours that stands between the program and PyTorch. `warnings` and
# `logging` pass over a frame whose name has these two words, as they look for the line to blame.
HIDDEN_FILE = "<frozen ddplab, hidden as importlib._bootstrap is>"

# Folders whose code is not the user's, even where it is not installed: a check's, for example.
LIBRARY_FOLDERS: set[str] = set()


@dataclass(frozen=True)
class Source:
    """Code that is in no file, such as a notebook cell."""

    label: str
    lines: tuple[str, ...]
    is_cell: bool = False


@cache
def _distance(filename: str) -> int:
    """0 for the user's code, 1 for an installed package, 2 for code that is never shown."""
    if filename.startswith((_OURS, "<frozen")):
        return 2
    if any(folder in filename for folder in _INSTALLED):
        return 2 if any(f"{folder}torch{os.sep}" in filename for folder in _INSTALLED) else 1
    if filename.startswith(tuple(LIBRARY_FOLDERS)):
        return 1
    return 2 if filename.startswith(_STANDARD_LIBRARY) else 0


def is_ours(filename: str) -> bool:
    return filename.startswith((_OURS, HIDDEN_FILE))


@cache
def is_users(filename: str) -> bool:
    return _distance(filename) == 0


def library_call(stack: Iterable[tuple[str, str]]) -> str | None:
    """The installed library's innermost function below the user's line, other than PyTorch's.

    `stack` has files and functions, innermost first. It gives "Trainer.fit in lightning".
    """
    for filename, function in stack:
        if is_users(filename):
            break
        if _distance(filename) == 1 and not filename.startswith(tuple(LIBRARY_FOLDERS)):
            package = Path(filename.rpartition(f"-packages{os.sep}")[2]).parts[0]
            return f"{function.replace('.<locals>', '')} in {package.removesuffix('.py')}"
    return None


class Sites:
    """Turns file names and line numbers into `SourceLine`s."""

    def __init__(self, sources: Mapping[str, Source], cwd: str) -> None:
        self._sources = sources
        self._cwd = cwd
        self._known: dict[tuple[str, int], SourceLine] = {}

    def own_lines(self, stack: Iterable[tuple[str, int]]) -> tuple[SourceLine, ...]:
        """The user's lines in `stack`; those of installed packages if the user has none there."""
        frames = list(stack)
        for distance in (0, 1):
            if found := [frame for frame in frames if _distance(frame[0]) == distance]:
                return tuple(self._line(*frame) for frame in found)
        return ()

    def innermost(self, stack: Iterable[tuple[str, int]]) -> SourceLine | None:
        """The first of `own_lines`, found without reading further."""
        installed = None
        for frame in stack:
            distance = _distance(frame[0])
            if distance == 0:
                return self._line(*frame)
            if distance == 1 and installed is None:
                installed = frame
        return installed and self._line(*installed)

    def _line(self, filename: str, number: int) -> SourceLine:
        if (filename, number) not in self._known:
            if source := self._sources.get(filename):
                label, text = source.label, "".join(source.lines[number - 1 : number])
            else:
                path = Path(filename)
                inside = path.is_relative_to(self._cwd)
                label = str(path.relative_to(self._cwd)) if inside else path.name
                text = linecache.getline(filename, number)
            in_cell = source is not None and source.is_cell
            self._known[filename, number] = SourceLine(label, number, text.strip(), in_cell)
        return self._known[filename, number]
