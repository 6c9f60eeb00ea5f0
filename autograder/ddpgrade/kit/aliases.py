"""Making a check's patch reach an answer that has imported the function by name."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def rebind(original: Callable[..., Any], replacement: _Function) -> _Function:
    """In a rank: point every global name for `original` at `replacement`, which is returned.

    An answer arrives before its check runs, so after `from torch import save` it holds the
    function itself, and a patch of `torch.save` alone would pass it by.
    """
    for holder in gc.get_referrers(original):
        if isinstance(holder, dict) and "__name__" in holder:
            holder.update({n: replacement for n, value in holder.items() if value is original})
    return replacement
