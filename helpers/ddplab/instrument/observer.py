"""Reports a rank's training: its forward, backward and step phases, its models and its data.

It adds no collective, draws no random number and changes no result.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers

from ddplab.instrument import torch_private
from ddplab.instrument.hooks import Listeners
from ddplab.instrument.patching import patch
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.replicas import ReplicaObserver
from ddplab.instrument.targets.training import DDP
from ddplab.trace.events import DDP_GRADIENT_SYNC, FSDP, Call
from ddplab.trace.observations import ModelId, Phase, Span


class Observer:
    """The hooks on a rank's training. Create one in a rank, and `close` it at the end."""

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        send, self._listeners = recorder.send, listeners
        self._now = recorder.now
        self._send_span = send.shorthand(Span("step", 0), "phase", "start", "end", soon=True)
        self._replicas = ReplicaObserver(recorder, send)
        self._span: tuple[Phase, float] | None = None
        self._stepping: torch.optim.Optimizer | None = None
        self._ddp_synced = False
        self._sharded_model: ModelId | None = None
        self._thread = threading.get_ident()

        recorder.on_call = self._on_call
        recorder.before_gradient_wait = self._replicas.catch_up
        patch(f"{DDP}.__init__", self._watch_wrapping)
        patch(f"{DDP}.forward", self._watch_ddp_forward)
        patch("torch.nn:Module.__call__", self._watch_module_call)
        torch_private.intercept_backward(self._on_backward)
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)

    def close(self) -> None:
        self._replicas.close()

    def _begin(self, phase: Phase) -> bool:
        """Start a span, and say whether it did: inside another span or thread, it doesn't."""
        if self._span or threading.get_ident() != self._thread:
            return False
        self._span = (phase, self._now())
        self._send_span(*self._span, None)
        return True

    def _end(self) -> None:
        if self._span:
            self._send_span(*self._span, self._now())
        self._span = None

    def _on_call(self, call: Call) -> None:
        if call.origin == DDP_GRADIENT_SYNC:
            self._ddp_synced = True
        elif call.origin == FSDP and call.op.startswith("reduce_scatter"):
            self._sharded_model = (call.group, 0)

    def _watch_wrapping(self, construct: Any) -> Callable[..., None]:
        @functools.wraps(construct)
        def watched(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
            construct(wrapper, *args, **kwargs)
            self._replicas.add(wrapper)

        return watched

    def _watch_ddp_forward(self, forward: Any) -> Callable[..., Any]:
        @functools.wraps(forward)
        def watched(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._replicas.forward(wrapper, (*args, *kwargs.values()))
            return forward(wrapper, *args, **kwargs)

        return watched

    def _watch_module_call(self, call: Any) -> Callable[..., Any]:
        is_compiling = torch.compiler.is_compiling

        # Cheaper than a global hook, which would put every layer's call on PyTorch's slow path.
        def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._span or not torch_private.has_parts(module):
                return call(module, *args, **kwargs)
            began = self._begin("forward")
            try:
                return call(module, *args, **kwargs)
            finally:
                if began:
                    self._end()

        return watched

    def _on_backward(self, proceed: Any) -> Any:
        if torch.compiler.is_compiling() or torch_private.backward_pass() != -1:
            return proceed()
        for before in self._listeners.before_backward:
            before(proceed.args[0])
        began = self._begin("backward")
        self._ddp_synced, self._sharded_model = False, None
        try:
            result = proceed()
        finally:
            if began:
                self._end()
        model = self._replicas.synced() if self._ddp_synced else self._sharded_model
        for listener in self._listeners.after_backward:
            listener(model)
        return result

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is self._stepping:  # its last step raised
            self._end()
        # An optimizer may step an inner one, as ZeRO does. Only the outer one's step counts.
        if not torch.compiler.is_compiling() and self._begin("step"):
            self._stepping = optimizer
            self._replicas.catch_up()

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer is self._stepping:
            self._stepping = None
            self._end()
            self._replicas.stepped(optimizer)
