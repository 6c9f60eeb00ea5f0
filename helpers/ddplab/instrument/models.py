"""The modules that a program calls in its first steps, by which its tensors get their names."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.recorder import Recorder
from ddplab.trace.events import SourceLine

_MODULES_KEPT = 64
_CALLS_WATCHED = 40  # in training, at the start and after each new optimizer


@dataclass
class CalledModule:
    """A module that the program called itself, while it was training."""

    module: weakref.ref[nn.Module]
    site: SourceLine | None
    first_buffers: dict[str, int] = field(default_factory=dict)  # checksums before its first call
    is_trained_through: bool = False  # its output was in the autograd graph


class ModelWatcher(Watcher):
    """Knows the modules that run and the DDP wrappers. It keeps none of them alive."""

    part = "the models"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site = recorder.site
        self._listeners = listeners
        self._called: dict[int, CalledModule] = {}
        self._wrapped: list[tuple[weakref.ref[nn.Module], bool, set[str]]] = []
        self._calls_left = 0
        self._hooks = self.guarded(self._before_forward), self.guarded(self._after_forward)
        listeners.wrapped.append(self.guarded(self._note_wrapper))
        self.hook("torch.optim:Optimizer.__init__", self._listen)
        self._listen()

    def _listen(self, *args: Any, **kwargs: Any) -> None:
        if not self._calls_left:
            self._listeners.before_forward.append(self._hooks[0])
            self._listeners.after_forward.append(self._hooks[1])
        self._calls_left = _CALLS_WATCHED

    def called(self) -> Iterator[tuple[nn.Module, CalledModule]]:
        for known in list(self._called.values()):
            if (module := known.module()) is not None:
                yield module, known

    def wrapped(self) -> Iterator[tuple[nn.Module, bool, set[str]]]:
        """Each model in DDP, whether its buffers are broadcast, and the names that DDP ignores."""
        for reference, broadcasts, ignored in self._wrapped:
            if (module := reference()) is not None:
                yield module, broadcasts, ignored

    def _note_wrapper(self, model: Any, wrapper: DistributedDataParallel) -> None:
        broadcasts = getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers)
        alive = [each for each in self._wrapped if each[0]() not in (None, wrapper.module)]
        entry = weakref.ref(wrapper.module), bool(broadcasts), set(wrapper.parameters_to_ignore)
        self._wrapped = [*alive, entry]

    def _before_forward(self, module: nn.Module) -> None:
        known = self._called.get(id(module))
        if (known and known.module() is module) or not torch.is_grad_enabled():
            return
        self._called = {id(alive): known for alive, known in self.called()}
        if len(self._called) < _MODULES_KEPT and not torch_private.is_traced():
            buffers = dict(module.named_buffers())
            first = dict(zip(buffers, checksums.of_state([*buffers.values()]), strict=True))
            self._called[id(module)] = CalledModule(weakref.ref(module), self._site(), first)

    def _after_forward(self, module: nn.Module, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if (known := self._called.get(id(module))) and not known.is_trained_through:
            known.is_trained_through = _is_in_graph(output)
        self._calls_left -= 1
        if not self._calls_left:
            drop(self._listeners.before_forward, self._hooks[0])
            drop(self._listeners.after_forward, self._hooks[1])


def name_in(module: nn.Module, name: str) -> str:
    """For example "Linear.weight", for a tensor that `module` knows by this name."""
    if isinstance(module, DistributedDataParallel):
        module, name = module.module, name.removeprefix("module.")
    return f"{type(module).__name__.removeprefix('FSDP')}.{name}"


def _is_in_graph(output: Any) -> bool:
    if isinstance(output, dict | list | tuple):
        return any(map(_is_in_graph, output.values() if isinstance(output, dict) else output))
    return isinstance(output, torch.Tensor) and output.requires_grad
