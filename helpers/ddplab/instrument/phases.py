"""Reports a rank's forward passes, backward passes and steps, and tells the other watchers."""

import functools
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers

from ddplab.instrument import torch_private
from ddplab.instrument.hooks import Listeners, Watcher, hidden
from ddplab.instrument.outline import Outline
from ddplab.instrument.patching import patch
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.targets.training import DDP
from ddplab.trace.events import FSDP, Call
from ddplab.trace.observations import ModelId, Phase, Span


class PhaseWatcher(Watcher):
    """The hooks on modules, autograd and optimizers. A phase inside another is part of that one."""

    part = "training"

    def __init__(self, recorder: Recorder, listeners: Listeners, outline: Outline | None) -> None:
        super().__init__(recorder.send)
        self._recorder = recorder
        self._listeners = listeners
        self._outline = outline
        self._wrapper: weakref.ref[Any] | None = None  # the latest that was called
        self._model: ModelId | None = None  # and its model
        self._clock_offset = recorder.clock_offset
        self._send_span = self.send.shorthand(Span("step", 0), *Span._fields, soon=True)
        self._phase: Phase | None = None
        self._start: float | None = None  # None for a phase that is left out of an outline
        self._thread = get_ident()
        self._models: weakref.WeakKeyDictionary[Any, ModelId] = weakref.WeakKeyDictionary()
        self._armed: list[ModelId] = []  # those that the next backward pass may synchronise
        self._sharded_model: ModelId | None = None
        self._steps: dict[int, int] = {}  # by the optimizer's id, for as long as it lives
        self._stepping: int | None = None
        self._closure_of: torch.optim.Optimizer | None = None  # whose closure is running

        listeners.call.append(self.guarded(self._on_call))
        self.hook(f"{DDP}.__init__", lambda wrapper, *args, **kwargs: wrapper, self._wrapped)
        patch("torch.nn:Module.__call__", self._watch_module_call)
        self.hook(
            "torch.autograd:_engine_run_backward",
            self._before_backward,
            self._after_backward,
            self._backward_failed,
        )
        optimizers.register_optimizer_step_pre_hook(self.guarded(self._before_step))
        optimizers.register_optimizer_step_post_hook(self.guarded(self._after_step))

    def close(self) -> None:
        if self._outline:
            self._outline.stop()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self._outline and self._outline.is_on:  # it needs to hear of each backward pass
            self._recorder.fail(error)

    def _begin(self, phase: Phase, is_outlined: bool = False) -> bool:
        """Start a span, and say whether it did: inside another span or thread, it doesn't."""
        if self._phase or get_ident() != self._thread:
            return False
        self._phase, self._start = phase, None
        if not is_outlined:
            self._start = perf_counter() + self._clock_offset
            self._send_span(phase, self._start, None)
        return True

    def _end(self) -> None:
        if self._start is not None:
            self._send_span(self._phase, self._start, perf_counter() + self._clock_offset)
        self._phase = None

    def _on_call(self, call: Call, arguments: Any, work: Any) -> None:
        if call.origin == FSDP and call.op.startswith("reduce_scatter"):
            self._sharded_model = (call.group, 0)

    def _wrapped(self, wrapper: DistributedDataParallel, result: None) -> None:
        if member := self._recorder.membership(wrapper.process_group):
            model = self._models[wrapper] = (member.group, member.position)
            for listener in self._listeners.wrapped[:]:
                listener(model, wrapper)

    def _before_ddp_forward(self, wrapper: Any, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if not self._wrapper or self._wrapper() is not wrapper:
            self._wrapper, self._model = weakref.ref(wrapper), self._models.get(wrapper)
        if model := self._model:
            if model not in self._armed:
                self._armed.append(model)
            for listener in self._listeners.ddp_forward[:]:
                listener(model, wrapper, (*args, *kwargs.values()))

    def _watch_module_call(self, call: Any) -> Callable[..., Any]:
        before, after = self.guarded(self._before_forward), self.guarded(self._after_forward)
        before_ddp, outline = self.guarded(self._before_ddp_forward), self._outline
        listening = self._listeners.before_forward

        # Cheaper than a global hook, which would put every layer's call on PyTorch's slow path.
        @functools.wraps(call)
        @hidden
        def hooked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return call(module, *args, **kwargs)
            if DistributedDataParallel in type(module).__mro__:  # isinstance is slow for an ABC
                before_ddp(module, args, kwargs)
            if self._phase or (outline and outline.is_on and not listening) or not before(module):
                return call(module, *args, **kwargs)
            output = None
            try:
                output = call(module, *args, **kwargs)
                return output
            finally:
                after(module, output)

        return hooked

    def _before_forward(self, module: nn.Module) -> bool:
        listeners = self._listeners.before_forward
        if not (listeners or torch_private.has_parts(module)) or is_compiling():
            return False
        if get_ident() != self._thread:
            return False
        for listener in listeners[:]:
            listener(module)
        if torch_private.has_parts(module):
            self._begin("forward")
        return True

    def _after_forward(self, module: nn.Module, output: Any) -> None:
        if self._phase == "forward":
            self._end()
        for listener in self._listeners.after_forward[:]:
            listener(module, output)

    def _before_backward(self, roots: Any, *args: Any, **kwargs: Any) -> tuple[bool, int] | None:
        if torch_private.backward_pass() != -1:
            return None
        if kwargs.get("accumulate_grad"):  # `autograd.grad` trains nothing
            for listener in self._listeners.before_backward[:]:
                listener(roots)
        self._sharded_model = None
        synced_before, is_outlined = self._recorder.sync.steps, False
        if self._outline:
            alone = self._wrapper() if self._wrapper and len(self._armed) == 1 else None
            is_outlined = self._outline.before_backward(alone)
        return self._begin("backward", is_outlined), synced_before

    def _backward_failed(self, token: tuple[bool, int], error: BaseException) -> None:
        if self._outline:
            self._outline.after_backward(False)
        if token[0]:
            self._end()

    def _after_backward(self, token: tuple[bool, int], result: Any) -> None:
        began, synced_before = token
        if self._outline:
            self._outline.after_backward(True)
        if began:
            self._end()
        model = self._sharded_model
        if self._recorder.sync.steps != synced_before:
            armed, self._armed = self._armed, []
            if not armed and len(self._models) == 1:  # the program called `forward` itself
                armed = list(self._models.values())
            model = armed[0] if armed else None
            for each in armed:
                for synced in self._listeners.synced:
                    synced(each)
        for listener in self._listeners.after_backward[:]:
            listener(model)
        if self._closure_of and began:
            self._begin_step(self._closure_of)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        key = id(optimizer)
        for listener in self._listeners.any_step[:]:
            listener(optimizer)
        if key == self._stepping and self._phase == "step":  # its last step raised
            self._end()
        # An optimizer may step an inner one, as ZeRO does. Only the outer one's step counts.
        if self._phase or self._closure_of not in (None, optimizer) or get_ident() != self._thread:
            return
        if key not in self._steps:
            self._steps[key] = 0
            weakref.finalize(optimizer, self._steps.pop, key).atexit = False
        self._stepping = key
        # With a closure, as in Lightning, the step proper begins after the backward pass.
        if (len(args) > 1 and args[1]) or kwargs.get("closure"):
            self._closure_of = optimizer
        else:
            self._begin_step(optimizer)

    def _begin_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._closure_of = None
        for listener in self._listeners.before_step[:]:
            listener(optimizer, self._steps[id(optimizer)] + 1)
        self._begin("step", bool(self._outline and self._outline.is_on))

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if (key := id(optimizer)) == self._stepping:
            if self._closure_of:  # it made no backward pass
                self._begin_step(optimizer)
            self._stepping = None
            self._end()
            step = self._steps[key] = self._steps[key] + 1
            for listener in self._listeners.after_step[:]:
                listener(optimizer, step)
