"""Reports checksums of the parameters and buffers that are trained outside DDP."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.models import ModelWatcher, name_in
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.schedule import is_examined
from ddplab.trace.events import Call
from ddplab.trace.observations import Checksums, ModelId, StateTensor, Unwrapped

_OPTIMIZERS_AWAITED = 16
_Getter = Callable[[], torch.Tensor | None]
# Calls that move activations, as they do between the parts of a model that is split over ranks.
_SPLIT_MODEL_OPS = ("all_gather", "all_to_all", "reduce_scatter", "scatter", "send", "recv")


@dataclass
class _State:
    """What trains along with one optimizer."""

    model: ModelId
    getters: list[_Getter]
    steps: int = 0

    def values(self) -> tuple[int, ...] | None:
        tensors = [get() for get in self.getters]
        gone = any(tensor is None for tensor in tensors)
        return None if gone or torch_private.is_traced() else checksums.of_state(tensors)


class UnwrappedStateWatcher(Watcher):
    """Finds that state at each optimizer's first step, and follows it from then on."""

    part = "the state outside DDP"

    def __init__(self, recorder: Recorder, listeners: Listeners, models: ModelWatcher) -> None:
        super().__init__(recorder.send)
        self._recorder, self._listeners, self._models = recorder, listeners, models
        self._states: dict[int, _State] = {}  # by the optimizer's id
        self._count = 0
        self._unstepped: list[weakref.ref[Any]] = []
        self._synced: ModelId | None = None
        self._in_pass = self._may_be_split = False
        self._taken: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # whose buffers are followed
        self._on_step = self.guarded(self._after_step)
        self._until_first_step: list[tuple[list[Any], Any]] = [
            (listeners.before_forward, self.guarded(self._before_forward)),
            (listeners.after_backward, self.guarded(self._after_backward)),
            (listeners.call, self.guarded(self._on_call)),
            (listeners.before_step, self.guarded(self._before_step)),
        ]
        self.hook("torch.optim:Optimizer.__init__", self._listen)

    def _listen(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._unstepped = [*self._unstepped[-_OPTIMIZERS_AWAITED:], weakref.ref(optimizer)]
        for listeners, listener in self._until_first_step:
            drop(listeners, listener)
            listeners.append(listener)

    def _before_forward(self, module: nn.Module) -> None:
        self._in_pass = torch.is_grad_enabled()

    def _after_backward(self, model: ModelId | None) -> None:
        self._synced, self._in_pass = model or self._synced, False

    def _on_call(self, call: Call, arguments: Any, work: Any) -> None:
        if self._in_pass and call.origin is None:
            is_batch = any(len(shape) > 1 for shape in call.shapes)  # as a logged loss is not
            self._may_be_split |= is_batch or call.op.startswith(_SPLIT_MODEL_OPS)

    def _before_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        if step != 1:
            return
        self._states.pop(id(optimizer), None)
        self._unstepped = [each for each in self._unstepped if each() not in (None, optimizer)]
        for listeners, listener in self._until_first_step:
            if not (self._unstepped and listeners is self._listeners.before_step):
                drop(listeners, listener)
        group = self._synced[0] if self._synced else self._recorder.default_group
        if not group or len(group.ranks) == 1 or torch_private.is_traced():
            return
        self._count += 1
        if found := [*self._parameters(optimizer), *self._buffers()]:
            tensors, getters, values = zip(*found, strict=True)
            state = self._states[id(optimizer)] = _State((group, -self._count), list(getters))
            self.send.soon(Unwrapped(state.model, tensors, values, bool(self._synced)))
            if self._on_step not in self._listeners.after_step:
                self._listeners.after_step.append(self._on_step)

    def _parameters(self, optimizer: Any) -> Iterator[tuple[StateTensor, _Getter, int]]:
        wrapped = {id(p) for model, _, _ in self._models.wrapped() for p in model.parameters()}
        names = {
            id(parameter): (name_in(module, name), known.site)
            for module, known in self._models.called()
            for name, parameter in module.named_parameters()
        }
        stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
        own = [p for p in stepped if id(p) not in wrapped and checksums.is_readable(p)]
        # One that needs no gradient is frozen, or a slice that the program fills by hand.
        own = [parameter for parameter in own if parameter.requires_grad]
        for parameter, value in zip(own, checksums.of_state(own), strict=True):
            nameless = (f"a parameter of shape {list(parameter.shape)}", self._recorder.site())
            name, site = names.get(id(parameter), nameless)
            tensor = StateTensor(name, tuple(parameter.shape), site, self._may_be_split)
            yield tensor, weakref.ref(parameter), value

    def _buffers(self) -> Iterator[tuple[StateTensor, _Getter, int]]:
        in_ddp = {
            id(layer): broadcasts or torch_private.is_normalization(layer) or bool(ignored)
            for model, broadcasts, ignored in self._models.wrapped()
            for layer in model.modules()
        }
        for module, known in self._models.called():
            for name, first in known.first_buffers.items() if known.is_trained_through else ():
                path, _, attribute = name.rpartition(".")
                layer = module.get_submodule(path)
                get = partial(_buffer, weakref.ref(layer), attribute)
                buffer = get()
                if in_ddp.get(id(layer)) or layer in self._taken or buffer is None:
                    continue
                if checksums.is_readable(buffer) and buffer.is_floating_point():
                    local = id(layer) in in_ddp or torch_private.is_normalization(layer)
                    shape, local = tuple(buffer.shape), local or self._may_be_split
                    yield StateTensor(name_in(module, name), shape, known.site, local), get, first
            self._taken.update(module.modules())

    def _after_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        if state := self._states.get(id(optimizer)):
            state.steps = step
            if is_examined(step) and (values := state.values()):
                self.send.soon(Checksums(state.model, (0, step), values, step, after_step=True))

    def close(self) -> None:
        for state in self._states.values():
            if values := state.values():
                self.send.soon(Checksums(state.model, None, values, state.steps))


def _buffer(layer: weakref.ref[nn.Module], name: str) -> torch.Tensor | None:
    """A buffer is often replaced rather than changed, so it is looked up each time."""
    return getattr(layer(), name, None)
