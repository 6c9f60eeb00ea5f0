"""Random numbers. Each simulated GPU has its own generator, so its draws leave the CPU's alone."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.devices import Device
from ddplab.instrument.simulated_gpus.node import Node

_Generator = torch.Generator
_GPU_STATES = "_ddplab_gpu_states"


class _GpuGenerator(_Generator):
    """What `torch.Generator("cuda")` gives."""

    gpu = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return Device("cuda", self.gpu) if callers.is_script(sys._getframe(1)) else Device("cpu")


class Generators:
    """The default generator of each GPU."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._defaults = tuple(self._new(gpu) for gpu in range(node.count))
        self._seed_all()

    def install(self) -> None:
        answers: dict[str, Callable[..., Any]] = {
            "manual_seed": lambda seed: self._seed([self._of(None)], seed),
            "manual_seed_all": lambda seed: self._seed(self._defaults, seed),
            "seed": lambda: self._seed([self._of(None)], _Generator().seed()),
            "seed_all": self._seed_all,
            "initial_seed": lambda: self._of(None).initial_seed(),
            "get_rng_state": lambda device="cuda": self._of(device).get_state(),
            "get_rng_state_all": self._states,
            "set_rng_state": self._set_state,
            "set_rng_state_all": self._set_states,
        }
        for name, function in answers.items():  # `torch.manual_seed` calls one of them
            callers.replace(f"torch.cuda:{name}", function)
            callers.replace(f"torch.cuda.random:{name}", function)
        callers.replace("torch.cuda:default_generators", self._defaults)
        callers.construct("torch:Generator", self._make)
        callers.around("torch:get_rng_state", self._save_with_cpu)
        callers.around("torch:set_rng_state", self._restore_with_cpu)

    def drawing(self, gpu: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that draws from the CPU's generator, with the GPU's in its place."""
        cpu, own = torch.default_generator, self._defaults[gpu]
        if kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        state = cpu.get_state()
        cpu.set_state(own.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            own.set_state(cpu.get_state())
            cpu.set_state(state)

    def _new(self, gpu: int) -> torch.Generator:
        generator = _GpuGenerator()
        generator.gpu = gpu
        return generator

    def _make(self, device: Any = "cpu") -> torch.Generator:
        gpu = None if device is None else self._node.gpu(device)
        return _Generator(device or "cpu") if gpu is None else self._new(gpu)

    def _of(self, device: Any) -> torch.Generator:
        return self._defaults[self._node.cuda_argument(device)]

    def _seed(self, generators: Iterable[torch.Generator], seed: int) -> None:
        for generator in generators:
            generator.manual_seed(int(seed))

    def _seed_all(self) -> None:
        self._seed(self._defaults, _Generator().seed())

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._defaults[: self._node.visible()]]

    def _set_state(self, new_state: torch.Tensor, device: Any = "cuda") -> None:
        generator = self._of(device)
        if new_state.numel() == generator.get_state().numel():
            generator.set_state(new_state)
        else:  # a real GPU's, from a checkpoint: a seed and an offset
            generator.manual_seed(hash(tuple(new_state.tolist())))

    def _set_states(self, new_states: Iterable[torch.Tensor]) -> None:
        for gpu, state in enumerate(new_states):
            self._set_state(state, gpu)

    def _save_with_cpu(self, original: Any) -> torch.Tensor:
        """Activation checkpointing and `fork_rng` see no GPU, and would save only the CPU's."""
        state = original()
        if not callers.is_script(sys._getframe(2)):
            vars(state)[_GPU_STATES] = self._states()
        return state

    def _restore_with_cpu(self, original: Any, new_state: torch.Tensor) -> None:
        original(new_state)
        self._set_states(getattr(new_state, _GPU_STATES, ()))
