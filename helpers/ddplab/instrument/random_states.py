"""Reports the global random generators' states over a model's first steps, without drawing."""

import pickle
import random
import zlib
from typing import Any

import numpy
import torch

from ddplab.instrument import torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.targets.data import LOADER_ITERATOR
from ddplab.trace.observations import ModelId, RandomStates

_STEPS_COMPARED = 3
_STEPS_WATCHED = 16


class RandomStateWatcher(Watcher):
    """Takes the states after each gradient sync, until it has a few steps' worth."""

    part = "random numbers"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site, self._listeners = recorder.site, listeners
        self._steps = 0
        self._before: dict[str, int] | None = None
        self._drawn: list[dict[str, int]] = []
        self._on_backward = self.guarded(self._after_backward)
        listeners.after_backward.append(self._on_backward)
        self.hook(f"{LOADER_ITERATOR}.__init__", self._skip_step)

    def _skip_step(self, *args: Any, **kwargs: Any) -> None:
        """A loader draws a seed as it starts, which says nothing about the training."""
        self._before = None

    def _after_backward(self, model: ModelId | None) -> None:
        if model is None or torch_private.is_traced():
            return
        self._steps += 1
        now, before = _states(), self._before
        self._before = now
        if before is not None:
            self._drawn.append({name: now[name] for name in before if now[name] != before[name]})
        if len(self._drawn) == _STEPS_COMPARED:
            always = [name for name in now if all(name in step for step in self._drawn)]
            states = {name: tuple(step[name] for step in self._drawn) for name in always}
            self.send.soon(RandomStates(model, states, self._site()))
        if len(self._drawn) == _STEPS_COMPARED or self._steps == _STEPS_WATCHED:
            drop(self._listeners.after_backward, self._on_backward)


def _states() -> dict[str, int]:
    generators = {"PyTorch's": torch.default_generator}
    if on_gpus := torch.cuda.default_generators:  # empty until CUDA has started
        generators["CUDA's"] = on_gpus[torch.cuda.current_device()]
    states = {name: hash(tuple(own.get_state().tolist())) for name, own in generators.items()}
    return states | {
        "NumPy's": zlib.crc32(pickle.dumps(numpy.random.get_state(legacy=False))),
        "Python's": hash(random.getstate()[1]),
    }
