"""Importing an instructor's file of checks or answers, which is in no package."""

import functools
import hashlib
import linecache
import sys
import traceback
from pathlib import Path
from types import ModuleType

MODULE_PREFIX = "ddpgrade_file_"


class BrokenFile(Exception):
    """The file raised an error. The text names the file, the line and the error."""


def import_file(file: Path) -> ModuleType:
    """The file as a module. It is run once, and again whenever it has been edited."""
    return _run(file.resolve(), file.read_bytes())


@functools.cache
def _run(file: Path, source: bytes) -> ModuleType:
    # A rank can't import a module of this name, so `launch` sends the functions themselves. It
    # isn't imported in the usual way, which would leave a __pycache__ to be released to students.
    name = MODULE_PREFIX + hashlib.sha256(bytes(file) + source).hexdigest()[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    linecache.checkcache(str(file))
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        cause = f"{type(error).__name__}: {error}"
        raise BrokenFile(f"{file.parent.name}/{file.name} fails in line {line}: {cause}") from error
    return module
