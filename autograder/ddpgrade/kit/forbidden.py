"""Keeping an answer from calling the very function that its exercise asks the student to build."""

import pkgutil
from typing import Any, NoReturn

from ddpgrade.kit.aliases import rebind
from ddpgrade.kit.crashes import Crash, raised


class Forbidden(BaseException):
    """The answer has called such a function. `except Exception` doesn't hide that."""


def forbid(*names: str) -> None:
    """In a rank: make each function or class, named as "module:name", raise `Forbidden`."""
    for name in names:
        module, _, attribute = name.partition(":")

        def refuse(*args: Any, called: str = attribute, **kwargs: Any) -> NoReturn:
            raise Forbidden(f"{called} is what this exercise builds.")

        original = pkgutil.resolve_name(name)
        if isinstance(original, type):
            original.__init__ = refuse  # type: ignore[misc]
        else:
            setattr(pkgutil.resolve_name(module), attribute, rebind(original, refuse))


FORBIDDEN = Crash(
    raised(Forbidden),
    "it calls PyTorch's own version of what it should build.",
    "Write that part yourself.",
)
