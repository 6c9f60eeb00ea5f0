"""Reports the files that a rank replaces, and the last ones that it tried to read.

`open` is wrapped, because an audit hook would also run for every `id()` and frame of the process.
"""

import builtins
import io
import os
import platform
import re
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from numpy.lib import _datasource as tables
from numpy.lib import format as arrays

from ddplab.instrument import checksums, file_contents
from ddplab.instrument.hooks import Listeners, Watcher
from ddplab.instrument.observed import Observed
from ddplab.instrument.patching import patch
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.tripwire import module_of
from ddplab.trace.events import POINT_TO_POINT, Call
from ddplab.trace.files import FileWrite, LastRead, Moment

_COMPARED_OF_A_LINE, _REPORTED_OF_A_LINE = 16, 1000
# Devices, and the caches that libraries share between processes on purpose.
_NOT_RESULTS = re.compile(
    r"^/(dev/(?!shm/)|proc/|sys/)|[/\\](\.cache|__pycache__|\.triton|torchinductor_[^/\\]*)[/\\]"
)


class FileWatcher(Watcher):
    """The hooks on `open`, `torch.save`, `numpy.save` and renaming."""

    part = "files"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._recorder = recorder
        self._writes: Counter[int] = Counter()  # by the id of the site, which `Sites` keeps
        self._open: dict[int, tuple[FileWrite, file_contents.WrittenBytes]] = {}  # by descriptor
        self._contents: dict[str, int] = {}
        self._reads: dict[bool, tuple[Any, Moment]] = {}  # the last, by whether it was missing
        self._signalled: Moment = None
        self._saving: str | None = None
        listeners.call.append(self.guarded(self._call))
        self.hook("torch:save", self._save, self._saved, self._not_saved)
        patch("torch.serialization:save", lambda _: torch.save)  # where pickle looks for it
        missing, renamed = self.guarded(self._missing), self.guarded(self._renamed)
        opener = Observed(io.open, self.guarded(self._opened), missing)
        opener.__module__ = "io"  # where pickle looks for it; from Python 3.12 it would be _io
        for owner, name, replacement in (
            (builtins, "open", opener),
            (io, "open", opener),
            # NumPy's text files are opened by the `open` that it found when it was imported.
            (tables, "open", Observed(tables.open, self.guarded(self._opened), missing)),
            (os, "replace", Observed(os.replace, renamed, missing)),
            (os, "rename", Observed(os.rename, renamed, missing)),
            (arrays, "write_array", Observed(arrays.write_array, self.guarded(self._array), id)),
        ):
            setattr(owner, name, replacement)

    def _moment(self) -> Moment:
        world = dist.group.WORLD
        member = None if world is None else self._recorder.membership(world)
        return (member.group.generation, member.position) if member else None

    def _call(self, call: Call, arguments: Any, work: Any) -> None:
        if call.op in POINT_TO_POINT or ("barrier" in call.op and call.group.name != "0"):
            self._signalled = self._moment()

    def _begin(self, name: Any) -> tuple[FileWrite | None, bool]:
        """Report the start of a write that matters, and say whether its contents are wanted."""
        if _is_ddplabs_own():
            return None, False
        site = self._recorder.site()
        count = self._writes[id(site)] = self._writes[id(site)] + 1
        if site is None or count > _REPORTED_OF_A_LINE or (path := _path(name)) is None:
            return None, False
        moment = self._moment()
        read, read_at = self._reads.get(False, (None, None))
        in_turn = moment is not None and moment == self._signalled
        in_turn |= read_at == moment and _path(read) == path
        write = FileWrite(path, _node(), site, self._recorder.now(), moment, in_turn)
        self.send(write)
        return write, count <= _COMPARED_OF_A_LINE

    def _finish(self, write: FileWrite, contents: int | None) -> None:
        self._contents.pop(write.path, None)
        if contents is not None:
            self._contents[write.path] = contents
        self.send.soon(replace(write, finished=True, ended=self._moment(), contents=contents))

    def _opened(
        self, result: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        if "r" in mode:
            self._reads[False] = file, self._moment()
            return
        if "a" in mode or kwargs.get("opener") or _path(file) == self._saving:
            return
        write, compare = self._begin(file)
        raw = getattr(getattr(result, "buffer", result), "raw", None)
        if write and compare and type(raw) is io.FileIO:
            descriptor = raw.fileno()
            closed = self.guarded(lambda contents: self._closed(descriptor, contents))
            self._open[descriptor] = write, file_contents.WrittenBytes(raw, self.guarded, closed)
        elif write:
            self._finish(write, None)

    def _closed(self, descriptor: int, contents: int) -> None:
        if known := self._open.pop(descriptor, None):
            self._finish(known[0], contents)

    def _written_to(self, file: Any) -> file_contents.WrittenBytes | None:
        is_open = type(file) in (io.BufferedWriter, io.BufferedRandom) and not file.closed
        known = self._open.get(file.fileno()) if is_open and type(file.raw) is io.FileIO else None
        return known[1] if known else None

    def _missing(self, error: FileNotFoundError) -> None:
        self._reads[True] = error.filename, self._moment()

    def _array(self, result: Any, /, fp: Any, array: Any, *args: Any, **kwargs: Any) -> None:
        if written := self._written_to(fp):  # NumPy writes to the descriptor itself
            written.replace(checksums.of_value(array) or 0)

    def _renamed(self, result: Any, /, src: Any, dst: Any, **kwargs: Any) -> None:
        if not kwargs and (write := self._begin(dst)[0]):
            self._finish(write, self._contents.pop(_path(src) or "", None))

    def _save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if written := self._written_to(f):
            written.replace(file_contents.of_object(obj))
        if not isinstance(f, str | os.PathLike):
            return None
        write, compare = self._begin(f)
        self._saving = write.path if write else None
        return write and (write, file_contents.of_object(obj) if compare else None)

    def _saved(self, token: tuple[FileWrite, int | None], result: Any) -> None:
        self._saving = None
        self._finish(*token)

    def _not_saved(self, token: Any, error: BaseException) -> None:
        self._saving = None

    def close(self) -> None:
        for write, written in list(self._open.values()):
            self.send.soon(replace(write, contents=written.checksum()))
        self._open.clear()
        for missing, (name, moment) in self._reads.items():
            if path := _path(name):
                self.send.soon(LastRead(path, os.fsdecode(name), _node(), moment, missing))


def _path(name: Any) -> str | None:
    """The full path, if `name` is one that may hold a program's results."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        given = os.path.abspath(os.fsdecode(name))
        path = os.path.realpath(given)
    except (OSError, ValueError):  # the working folder is gone, or the name is no path
        return None
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return None if is_special or _NOT_RESULTS.search(given) else path


def _is_ddplabs_own() -> bool:
    """Whether the running write is the launcher's, such as that of the rendezvous port."""
    frame = sys._getframe()
    between = (__name__, Watcher.__module__, Observed.__module__, "pathlib")
    while frame.f_back and module_of(frame).startswith(between):
        frame = frame.f_back
    return module_of(frame).startswith("ddplab.")


def _node() -> str:
    """Names the machine. A simulated node counts as one of its own."""
    return f"{platform.node()}/{os.environ.get('GROUP_RANK', '')}"
