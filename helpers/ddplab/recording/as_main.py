"""Running a script or a module as Python's own command line would."""

import builtins
import importlib.abc
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

# What `python -m` calls. The public `run_module` would take `__main__` away before exit handlers.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def run_as_main(target: str, is_module: bool, args: Sequence[str]) -> None:
    """Do `python TARGET ARGS` or `python -m TARGET ARGS`, from within `python -m`."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    sys.argv[:] = ["-m" if is_module else target, *args]
    if is_module:
        return _run_module_as_main(target)
    path = os.path.join(os.getcwd(), target)
    if not sys.flags.safe_path:
        del sys.path[0]
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
        return _run_module_as_main("__main__", False)
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if compiled else compile(loader.get_data(path), path, "exec")
    exec(code or "", vars(main))


def _scripts_part(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback below `run_as_main`."""
    part = traceback
    while part and part.tb_frame.f_code is not run_as_main.__code__:
        part = part.tb_next
    return part.tb_next if part else traceback


def hide_our_frames() -> None:
    """Have Python report the exception that is on its way out as if the script alone had run."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        sys.excepthook = hook
        sys.last_traceback = error.__traceback__ = _scripts_part(traceback)
        hook(kind, error, error.__traceback__)

    sys.excepthook = report


def after_import(name: str, then: Callable[[], None]) -> None:
    """Call `then` as soon as this module has been imported, which is left to the script."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _ImportNotice(name, then))


class _ImportNotice(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._idle = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._idle:
            return None
        self._idle = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._idle = False  # a library may only be asking whether it is installed
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._then()

            loader.exec_module = exec_module
        return spec
