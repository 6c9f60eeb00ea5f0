"""`%%ranks N`: run a cell on N ranks, the way torchrun runs a script."""

import argparse
import shlex
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NoReturn

import cloudpickle

from ddplab import colab_ipython
from ddplab.display import shell, show_error
from ddplab.launcher.api import launch
from ddplab.launcher.global_names import code_blocks, global_names
from ddplab.launcher.run import LaunchError
from ddplab.launcher.serialization import SerializationError
from ddplab.link import from_options

_USAGE = (
    "%%ranks N [--nodes N] [--simulated-gpus N] [--backend nccl] [--timeout SECONDS] "
    "[--link LATENCY,BANDWIDTH] [--between-nodes LATENCY,BANDWIDTH] [--no-init] [--as NAME]"
)


class RanksError(Exception):
    """The cell could not be started."""

    def _render_traceback_(self) -> list[str]:
        return show_error(f"%%ranks: {self}")


def register(ipython: Any) -> None:
    colab_ipython.name_cells(ipython)
    ipython.register_magic_function(ranks, "cell")
    if magic_first not in ipython.input_transformers_cleanup:
        ipython.input_transformers_cleanup.append(magic_first)


def magic_first(lines: list[str]) -> list[str]:
    """Move `%%ranks` above the comments before it, since IPython only looks at the first line."""
    for number, line in enumerate(lines):
        if line.split()[:1] == ["%%ranks"]:
            return [line, *lines[:number], *lines[number + 1 :]]
        if line.strip()[:1] not in ("", "#"):
            break
    return lines


def ranks(line: str, cell: str) -> None:
    """Run this cell as a script on N ranks, each with a copy of the notebook's globals it uses.

    %%ranks N [--nodes N] [--simulated-gpus N] [--backend nccl] [--timeout SECONDS]
              [--link LATENCY,BANDWIDTH] [--between-nodes LATENCY,BANDWIDTH]

    The default process group is ready, unless the cell calls init_process_group or you pass
    --no-init. Nothing that the cell assigns comes back; `--as run` keeps the Run as `run`.
    """
    options = _options(line)
    keep = options.pop("keep")
    code = _compile(cell)
    options["init"] &= "init_process_group" not in _words(code)
    notebook = shell().user_ns
    try:
        run = launch(_run_as_script, code, _user_of_globals(code, notebook), **options)
    except LaunchError as error:
        if keep:
            notebook[keep] = error.run
        raise
    except SerializationError as error:
        raise RanksError(error.describe("cell")) from None
    except (ValueError, RuntimeError) as error:  # launch has refused an option
        raise RanksError(str(error)) from error
    if keep:
        notebook[keep] = run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RanksError(f"{message}.\nUsage: {_USAGE}")


def _options(line: str) -> dict[str, Any]:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("world_size", metavar="N", type=int)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--simulated-gpus", type=int)
    parser.add_argument("--backend")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--link", default=None)
    parser.add_argument("--between-nodes", default=None)
    parser.add_argument("--no-init", dest="init", action="store_false", default=True)
    parser.add_argument("--as", dest="keep", default=None)
    try:
        options = parser.parse_args(shlex.split(line, comments=True))
    except ValueError as error:
        parser.error(str(error).lower())
    if options.keep is not None and not options.keep.isidentifier():
        parser.error(f"--as needs a variable's name, not {options.keep!r}")
    try:
        options.link = from_options(options.link, vars(options).pop("between_nodes"))
    except ValueError as error:
        raise RanksError(str(error)) from None
    return vars(options)


def _compile(cell: str) -> CodeType:
    """The cell's code, named after the running cell, with the magic's own line as line 1."""
    compiler = shell().compile
    names = (
        compiler.format_code_name(frame.f_code.co_filename)
        for frame, _ in traceback.walk_stack(None)
    )
    label = next(filter(None, names), ("Cell", "In[0]"))[1]
    number = label.removeprefix("In[").removesuffix("]")
    source = f"# %%ranks\n{cell}"
    try:
        return compile(source, compiler.cache(source, int(number)), "exec", dont_inherit=True)
    except SyntaxError as error:
        text = (error.text or "").strip()
        advice = "\nThe cell is plain Python: it can't hold % or ! commands."
        raise RanksError(
            f"{type(error).__name__}: {error.msg}\n  Cell {number}, line {error.lineno}  {text}"
            + advice * text.startswith(("%", "!"))
        ) from None


def _words(code: CodeType) -> set[str]:
    """Every global's and attribute's name."""
    return {name for block in code_blocks(code) for name in block.co_names}


def _user_of_globals(code: CodeType, notebook: dict[str, Any]) -> Callable[[], Any]:
    """A function that uses the same globals as the cell, since pickling a function brings those.

    In a rank it shares one namespace with the notebook's other functions, as it does here.
    """
    found = global_names(code)
    read, bound = set(found.read), found.bound | found.bound_inside
    # A name that the cell binds may only happen to exist in the notebook, as `file` often does.
    used = [
        name
        for name in sorted(read & notebook.keys())
        if name not in bound or _can_be_sent(notebook[name])
    ]
    stub = eval(f"lambda: [{', '.join(used)}]").__code__
    # cloudpickle imports the submodules whose names the code mentions, as in `xml.dom`.
    names = (*stub.co_names, *sorted(_words(code)))
    return FunctionType(stub.replace(co_names=names, co_name="cell", co_qualname="cell"), notebook)


def _can_be_sent(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


class _Main:
    """Stands in for the `__main__` module, whose own `__dict__` can't be replaced."""


def _run_as_script(code: CodeType, cell: Callable[[], Any]) -> None:
    # Plain pickle, which the object collectives use, looks for the cell's classes in `__main__`.
    main: Any = _Main()
    main.__dict__ = cell.__globals__
    for name, value in vars(sys.modules["__main__"]).items():
        vars(main).setdefault(name, value)
    sys.modules["__main__"] = main
    exec(code, vars(main))
