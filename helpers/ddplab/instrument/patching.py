"""The one way to patch PyTorch.

Each patch first compares PyTorch's parameters with those in `targets`, so that a release which has
changed them gets an error, and never a wrong record.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ddplab import torch_versions
from ddplab.instrument.targets import SIGNATURES

# What stands in each patched target's place in this process.
applied: dict[str, Any] = {}
# The targets whose signatures are the listed ones, with their parameters.
_known: dict[str, tuple[Any, list[str]]] = {}


class UnsupportedTorch(RuntimeError):
    """This PyTorch lacks something that ddplab needs, or has changed its signature."""


def find(target: str) -> Any:
    """The object that "module:attribute" names in PyTorch."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        raise _unsupported(target, f", which torch {torch.__version__} doesn't have") from None


def patch(target: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(original)` in the target's place. A second patch wraps the first."""
    replacement = wrap(_checked(target))
    setattr(*_place(target), replacement)
    applied[target] = replacement


@contextmanager
def patched(target: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Like `patch`, until the block ends."""
    # Read from its class in the usual way, a compiled or static method loses what binds it.
    original = inspect.getattr_static(*_place(target))
    patch(target, wrap)
    try:
        yield
    finally:
        patch(target, lambda _: original)
        applied[target] = find(target)


def add_alias(target: str, other: str) -> None:
    """Make the target another name for `other`, unless this PyTorch has it."""
    owner, name = _place(target)
    if not hasattr(owner, name):
        setattr(owner, name, find(other))


def _place(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return find(f"{module}:{owner}"), name


def patch_operator(
    name: str, library: torch.library.Library, make_kernel: Callable[[Any, list[str]], Any]
) -> None:
    """Give an operator, such as "c10d.send", the kernel `make_kernel(redispatch, parameters)`."""
    target = f"torch:ops.{name}.default"
    operator = _checked(target)
    applied[target] = make_kernel(operator.redispatch, _known[target][1])
    library.impl(name.partition(".")[2], applied[target], "BackendSelect", with_keyset=True)


def check_ahead(targets: Iterable[str]) -> None:
    """Compare these signatures now, so that each process that is forked from this one needn't."""
    for target in targets:
        with suppress(UnsupportedTorch):  # the rank that patches it says so
            _checked(target)


def _checked(target: str) -> Any:
    """The target, if its signature is the listed one."""
    original, expected = find(target), SIGNATURES[target]
    if expected == "..." or original is applied.get(target):
        return original
    if target in _known and original is _known[target][0]:
        return original
    found = ", ".join(parameters := _parameters(original))
    open_ended = expected.endswith("...") and f"{found}, ".startswith(expected.removesuffix("..."))
    if found != expected and not open_ended:
        raise _unsupported(
            target, f"({expected}), which in torch {torch.__version__} takes ({found})"
        )
    _known[target] = original, parameters
    return original


def _parameters(function: Any) -> list[str]:
    if schema := getattr(function, "_schema", None):  # an operator
        return [argument.name for argument in schema.arguments]
    if inspect.isfunction(function):
        stars: dict[Any, str] = {
            inspect.Parameter.VAR_POSITIONAL: "*",
            inspect.Parameter.VAR_KEYWORD: "**",
        }
        parameters = inspect.signature(function).parameters.values()
        return [stars.get(parameter.kind, "") + parameter.name for parameter in parameters]
    # A compiled function gives its signature only in its docstring: that of its first overload.
    text = (function.__doc__ or "").strip()
    first_line = text.rpartition("Overloaded function.\n\n1. ")[2].partition("\n")[0]
    return re.findall(r"(?:^\w+\(|, )(\**\w+)", first_line)


def _unsupported(target: str, change: str) -> UnsupportedTorch:
    return UnsupportedTorch(
        f"ddplab needs {target.replace(':', '.')}{change}. "
        f"Install a tested release: {torch_versions.INSTALL_TESTED}"
    )
