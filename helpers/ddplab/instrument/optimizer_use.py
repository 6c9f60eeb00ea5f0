"""Reports whether each optimizer is stepped, gets gradients, and has them zeroed."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.models import ModelWatcher, name_in
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.schedule import is_examined
from ddplab.trace.observations import OptimizerUse

_OPTIMIZERS_WATCHED = 16
_ZEROING_STEPS_WATCHED = 8


@dataclass
class _Watched:
    """One optimizer, of which nothing is kept alive."""

    optimizer: weakref.ref[Optimizer]
    use: OptimizerUse
    without_gradient: set[int]  # the ids of its tensors that have never had one
    passes: int = 0
    first_values: tuple[int, ...] | None = None  # checksums of a few tensors, before any step
    # A parameter whose gradient wasn't zero at the last step, while no zeroing has been seen.
    probe: weakref.ref[torch.Tensor] | None = None
    probe_before: tuple[int, int] | None = None
    accumulated: bool = False  # a backward pass has added to that gradient
    ever_zeroed: bool = False

    def tensors(self) -> list[torch.Tensor]:
        groups = getattr(self.optimizer(), "param_groups", ())
        return [tensor for group in groups for tensor in group["params"]]


class OptimizerWatcher(Watcher):
    """Follows each optimizer through its first steps, and for longer while it looks wrong."""

    part = "the optimizers"

    def __init__(self, recorder: Recorder, listeners: Listeners, models: ModelWatcher) -> None:
        super().__init__(recorder.send)
        self._site, self._listeners, self._models = recorder.site, listeners, models
        self._all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watched: dict[int, _Watched] = {}  # by the optimizer's id
        self._count = 0
        self._hooks: list[tuple[list[Any], Any]] = [
            (listeners.before_backward, self.guarded(self._before_backward)),
            (listeners.any_step, self.guarded(self._before_step)),
            (listeners.after_backward, self.guarded(self._after_backward)),
        ]
        self.hook("torch.optim:Optimizer.__init__", lambda made, *a, **k: [made], self._add)

    def _add(self, made: list[Optimizer], result: None) -> None:
        (optimizer,) = made
        self._all.add(optimizer)
        self._count += 1
        if len(list(self._alive())) >= _OPTIMIZERS_WATCHED:
            return
        trained = {id(p) for g in optimizer.param_groups for p in g["params"] if p.requires_grad}
        use = OptimizerUse(self._count, self._site(), len(trained))
        self._watched[id(optimizer)] = _Watched(weakref.ref(optimizer), use, trained)
        for listeners, listener in self._hooks:
            drop(listeners, listener)
            listeners.append(listener)

    def _alive(self) -> Iterator[_Watched]:
        self._watched = {key: own for key, own in self._watched.items() if own.optimizer()}
        return iter(list(self._watched.values()))

    def _update(self, watched: _Watched, **changes: Any) -> None:
        watched.use = replace(watched.use, **changes)
        self.send.soon(watched.use)

    def _before_backward(self, roots: Any) -> None:
        for watched in self._alive():
            if probe := watched.probe:
                gradient = getattr(probe(), "grad", None)
                if gradient is not None and _is_nonzero(gradient):
                    watched.probe_before = _identity(gradient)
                else:
                    watched.probe, watched.ever_zeroed = None, True

    def _after_backward(self, model: Any) -> None:
        for watched in self._alive():
            watched.passes += 1
            if watched.probe and (gradient := getattr(watched.probe(), "grad", None)) is not None:
                watched.accumulated |= _identity(gradient) != watched.probe_before
            if not watched.use.steps and is_examined(watched.passes):
                self._note_pass_before_step(watched)
        if not self._watched:
            for listeners, listener in self._hooks:
                drop(listeners, listener)

    def _note_pass_before_step(self, watched: _Watched) -> None:
        self._note_gradients(watched)
        tensors = [t for t in watched.tensors() if t.is_leaf and t.grad is not None][-2:]
        if not tensors or torch_private.is_traced():
            return
        values = checksums.of_state(list(map(torch_private.local_part, tensors)))
        if watched.first_values in (None, values):
            watched.first_values = values
            self._update(watched, passes_before_step=watched.passes)
        else:  # it steps unseen, in compiled code, or the program updates them by hand
            self._forget(watched)

    def _forget(self, watched: _Watched) -> None:
        self._update(watched, passes_before_step=0)
        self._watched.pop(id(watched.optimizer()), None)

    def _before_step(self, optimizer: Optimizer) -> None:
        watched = self._watched.get(id(optimizer))
        if not watched or watched.optimizer() is not optimizer:
            return
        steps = watched.use.steps + 1
        if not is_examined(steps):
            watched.use = replace(watched.use, steps=steps)
            return
        if steps == 1:
            self._excuse_others(watched)
        self._note_gradients(watched)
        stale, left_out = self._stale(watched) if watched.passes else (0, None)
        not_zeroed = 0 if watched.ever_zeroed else watched.use.steps_not_zeroed
        not_zeroed += bool(watched.probe and watched.accumulated)
        self._choose_probe(watched, steps)
        site = watched.use.step_site or self._site()
        self._update(
            watched,
            **{"steps": steps, "step_site": site, "steps_not_zeroed": not_zeroed},
            **{"stale": stale, "left_out": left_out},
        )
        if steps > _ZEROING_STEPS_WATCHED and not stale:
            del self._watched[id(optimizer)]

    def _excuse_others(self, stepped: _Watched) -> None:
        """An optimizer that another has replaced, or that waits for its turn, needs no step."""
        ids = set(map(id, stepped.tensors()))
        for other in self._alive():
            if other is not stepped and not other.use.steps and ids & {*map(id, other.tensors())}:
                self._forget(other)

    def _note_gradients(self, watched: _Watched) -> None:
        if watched.without_gradient:
            tensors = (tensor for tensor in watched.tensors() if tensor.is_leaf)
            watched.without_gradient -= {id(t) for t in tensors if t.grad is not None}

    def _stale(self, watched: _Watched) -> tuple[int, str | None]:
        """How many of its tensors no model uses, if a model has gradients that nothing steps."""
        if not watched.without_gradient:
            return 0, None
        used = {
            id(parameter): (name_in(module, name), parameter)
            for module, _ in self._models.called()
            for name, parameter in module.named_parameters()
        }
        stepped = {id(p) for each in self._all for g in each.param_groups for p in g["params"]}
        left_out = [
            name for key, (name, p) in used.items() if key not in stepped and p.grad is not None
        ]
        stale = watched.without_gradient - used.keys()
        return (len(stale), left_out[0]) if stale and left_out else (0, None)

    def _choose_probe(self, watched: _Watched, steps: int) -> None:
        watched.probe, watched.accumulated = None, False
        if not watched.ever_zeroed and steps <= _ZEROING_STEPS_WATCHED:
            for tensor in [tensor for tensor in watched.tensors() if tensor.is_leaf][-4:]:
                if tensor.grad is not None and _is_nonzero(tensor.grad):
                    watched.probe = weakref.ref(tensor)
                    return


def _identity(gradient: torch.Tensor) -> tuple[int, int]:
    return id(gradient), torch_private.version(torch_private.local_part(gradient))


def _is_nonzero(gradient: torch.Tensor) -> bool:
    local = torch_private.local_part(gradient)
    return not torch_private.is_traced() and checksums.of_state([local]) != (0,)
