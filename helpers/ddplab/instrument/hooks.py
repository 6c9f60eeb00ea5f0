"""Watching a program without harming it.

Our code runs before and after PyTorch's, never around it, so an error is plainly ours or the
program's. One of ours switches its `Watcher` off and is reported, and the program goes on.
"""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from ddplab.instrument.patching import patch
from ddplab.trace.codec import Sender
from ddplab.trace.events import Call, Unwatched
from ddplab.trace.observations import ModelId

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class Listeners:
    """What watchers are told of. Each appends its `guarded` functions, and may remove them."""

    # A call that DDP didn't make itself has been issued. The dict has the c10d operator's
    # arguments. A repeated call comes as the first of them, with that one's counts and time.
    call: list[Callable[[Call, dict[str, Any], dist.Work | None], Any]] = field(
        default_factory=list
    )
    # `Work.wait` is about to run.
    wait: list[Callable[[dist.Work], Any]] = field(default_factory=list)
    # A backward pass is about to start from these tensors.
    before_backward: list[Callable[[Sequence[Any]], Any]] = field(default_factory=list)
    # It is over, and synchronised the gradients of this model, if of any.
    after_backward: list[Callable[[ModelId | None], Any]] = field(default_factory=list)


class Watcher:
    """One part of the watching in a rank. `part` names it in the report, should it fail."""

    part: ClassVar[str]

    def __init__(self, send: Sender) -> None:
        self.send = send
        self.is_on = True

    def close(self) -> None:
        """Report what is left, as the rank ends."""

    def guarded(
        self, function: Callable[_Arguments, _Result]
    ) -> Callable[_Arguments, _Result | None]:
        """`function`, except that it gives None once this watcher has failed, and never raises."""

        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
            if self.is_on:
                try:
                    return function(*args, **kwargs)
                except Exception as error:
                    self.is_on = False
                    report_failure(self.send, self.part, error)
            return None

        return run

    def hook(
        self,
        target: str,
        before: Callable[..., Any],
        after: Callable[[Any, Any], None] | None = None,
        failed: Callable[[Any, BaseException], None] | None = None,
    ) -> None:
        """Call `before` with the arguments of each call of the target.

        If it returns a token other than None, `after(token, result)` or `failed(token, error)`
        follows the call.
        """
        begin = self.guarded(before)
        end, fail = after and self.guarded(after), failed and self.guarded(failed)
        is_compiling = torch.compiler.is_compiling

        def wrap(original: Any) -> Callable[..., Any]:
            @functools.wraps(original)
            def hooked(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or (token := begin(*args, **kwargs)) is None:
                    return original(*args, **kwargs)
                try:
                    result = original(*args, **kwargs)
                except BaseException as error:
                    if fail:
                        fail(token, error)
                    raise
                if end:
                    end(token, result)
                return result

            return hooked

        patch(target, wrap)


def report_failure(send: Sender, part: str, error: Exception) -> None:
    """Say that a part is no longer watched, if that can still be said."""
    with contextlib.suppress(Exception):
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        send(Unwatched(part, f"{type(error).__name__}: {str(error)[:300]} ({where})"))
