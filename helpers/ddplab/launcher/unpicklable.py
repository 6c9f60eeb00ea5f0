"""Naming the variable that keeps a function from being pickled."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from ddplab.launcher.global_names import global_names


def name_unpicklable(fn: Any, args: tuple[Any, ...], dump: Callable[[Any], None]) -> str:
    """Name what `dump` fails on, as in "The global `lock`, which `train` uses,"."""

    def fails(value: Any) -> bool:
        try:
            dump(value)
        except Exception:
            return True
        return False

    seen: set[int] = set()

    def innermost(value: Any) -> str | None:
        seen.add(id(value))
        for name, part in _parts(value):
            if id(part) not in seen and fails(part) and (found := innermost(part) or name):
                return found
        return None

    named = [(f"Argument {n} (a {type(arg).__name__})", arg) for n, arg in enumerate(args, 1)]
    for name, value in [("The function", fn), *named]:
        if fails(value):
            return innermost(value) or name
    return "Something that the function uses"


def _parts(value: Any) -> Iterator[tuple[str | None, Any]]:
    """The objects that are pickled along with `value`, each with a name if it is a variable."""
    if isinstance(value, types.FunctionType):
        user = f"which `{value.__qualname__.rpartition('<locals>.')[2]}` uses,"
        for name in global_names(value.__code__).read:
            if name in value.__globals__:
                yield f"The global `{name}`, {user}", value.__globals__[name]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield f"The variable `{name}`, {user}", cell.cell_contents
    elif isinstance(value, type):
        yield from ((None, attribute) for attribute in vars(value).values())
    elif isinstance(value, list | tuple):
        yield from ((None, item) for item in value)
    else:
        yield None, type(value)
