"""Running a script or a module as `__main__`, inside a rank."""

import runpy
import sys
from pathlib import Path

from ddplab.launcher import interpreter


def run_as_main(name: str, is_module: bool) -> None:
    main = vars(sys.modules["__main__"])
    try:
        if is_module:  # as `python -m` does: run_module would give `__main__` back too soon
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        else:
            main["__file__"] = name
            exec(compile(Path(name).read_bytes(), name, "exec"), main)
        interpreter.run_exit_handlers()
    except SystemExit as stop:
        interpreter.run_exit_handlers()
        if stop.code:
            raise
    finally:
        sys.settrace(None)  # pdb must not step on into ddplab
        interpreter.flush_files()
