"""Watching a program without harming it.

Our code runs before and after PyTorch's, never around it, so an error is plainly ours or the
program's. One of ours switches its `Watcher` off and is reported, and the program goes on.
"""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, ClassVar, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.compiler import is_compiling, is_dynamo_compiling

from ddplab.instrument import torch_private
from ddplab.instrument.patching import patch
from ddplab.trace.codec import Sender
from ddplab.trace.events import Call, Unwatched
from ddplab.trace.frames import is_from_signal_handler
from ddplab.trace.observations import ModelId
from ddplab.trace.sites import HIDDEN_FILE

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
    # DDP is about to all-reduce this bucket of the rank's own gradients.
    bucket: list[Callable[[torch.Tensor], Any]] = field(default_factory=list)
    # A model has been wrapped in DDP; a wrapper's forward pass begins, with these inputs; and a
    # backward pass has synchronised a model's gradients.
    wrapped: list[Callable[[ModelId, Any], Any]] = field(default_factory=list)
    ddp_forward: list[Callable[[ModelId, Any, tuple[Any, ...]], Any]] = field(default_factory=list)
    synced: list[Callable[[ModelId], Any]] = field(default_factory=list)
    # A module that no other module is calling is about to run, or has given this output.
    before_forward: list[Callable[[torch.nn.Module], Any]] = field(default_factory=list)
    after_forward: list[Callable[[torch.nn.Module, Any], Any]] = field(default_factory=list)
    # An optimizer is about to step, even inside a backward pass or another optimizer's step.
    any_step: list[Callable[[torch.optim.Optimizer], Any]] = field(default_factory=list)
    # An outermost optimizer is about to take its n-th step, counted from 1, or has taken it.
    before_step: list[Callable[[torch.optim.Optimizer, int], Any]] = field(default_factory=list)
    after_step: list[Callable[[torch.optim.Optimizer, int], Any]] = field(default_factory=list)


class Watcher:
    """One part of the watching in a rank. `part` names it in the report, should it fail."""

    part: ClassVar[str]

    def __init__(self, send: Sender) -> None:
        self.send = send
        self.is_on = True
        self.dependents: Sequence[Watcher] = ()  # those that would be misled without this one

    def close(self) -> None:
        """Report what is left, as the rank ends."""

    def guarded(
        self, function: Callable[_Arguments, _Result]
    ) -> Callable[_Arguments, _Result | None]:
        """`function`, except that it gives None once this watcher has failed, and never raises."""

        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
            if not is_dynamo_compiling() and self.is_on:
                try:
                    return function(*args, **kwargs)
                except Exception as error:
                    self.fail(error)
                    if is_from_signal_handler(error):
                        raise
            return None

        return torch_private.outside_dynamo(run)

    def fail(self, error: Exception) -> None:
        for watcher in (self, *self.dependents):
            watcher.is_on = False
        report_failure(self.send, self.part, error)

    def hook(
        self,
        target: str,
        before: Callable[..., Any],
        after: Callable[[Any, Any], None] | None = None,
        failed: Callable[[Any, BaseException], None] | None = None,
        needed: Sized = (True,),
    ) -> None:
        """Call `before` with the arguments of each call of the target.

        If it returns a token other than None, `after(token, result)` or `failed(token, error)`
        follows the call. While `needed` is empty, nothing is called.
        """
        begin = self.guarded(before)
        end, fail = after and self.guarded(after), failed and self.guarded(failed)

        def wrap(original: Any) -> Callable[..., Any]:
            @functools.wraps(original)
            @hidden
            def hooked(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or not needed or (token := begin(*args, **kwargs)) is None:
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


def hidden(function: torch_private.Function) -> torch_private.Function:
    """Hide a function that calls PyTorch for the program from warnings and from `torch.compile`."""
    function.__code__ = function.__code__.replace(co_filename=HIDDEN_FILE)
    return torch_private.outside_dynamo(function, with_callees=False)


def drop(listeners: list[Any], listener: Any) -> None:
    """Take a listener off its list, if it is on it."""
    if listener in listeners:
        listeners.remove(listener)


def report_failure(send: Sender, part: str, error: Exception) -> None:
    """Say that a part is no longer watched, if that can still be said."""
    with contextlib.suppress(Exception):
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        send(Unwatched(part, f"{type(error).__name__}: {str(error)[:300]} ({where})"))
