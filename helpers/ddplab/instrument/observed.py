"""A look at the calls of a function outside PyTorch, such as `open`."""

import functools
import io
from collections.abc import Callable
from typing import Any

from ddplab.instrument.hooks import hidden


class Observed:
    """Stands for a function and, like a builtin, never becomes a method.

    `done` gets each result and then the arguments. `failed` gets a `FileNotFoundError`.
    """

    def __init__(self, original: Any, done: Callable[..., Any], failed: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._parts = original, done, failed

    @hidden
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original, done, failed = self._parts
        try:
            result = original(*args, **kwargs)
        except FileNotFoundError as error:
            failed(error)
            raise
        done(result, *args, **kwargs)
        return result

    def __reduce__(self) -> Any:
        original = self._parts[0]
        return "open" if self is io.open else (_same, (original,))


def _same(value: Any) -> Any:
    return value
