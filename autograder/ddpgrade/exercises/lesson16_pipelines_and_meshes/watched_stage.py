"""One rank's stage of a pipeline, which notes its passes and sends, and what autograd keeps."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpgrade.kit import Answer
from ddpgrade.kit.forbidden import forbid
from ddpgrade.kit.training import gradient_of
from ddplab.instrument.patching import patched

SHAPE = (2, 3)
CRITERION = nn.MSELoss()


class Role(NamedTuple):
    """What one rank is given. `gpipe` gets no order."""

    order: str | None
    layers: nn.Module
    batches: list[tuple[Tensor | None, Tensor | None]]
    previous: int | None
    following: int | None


class Seen(NamedTuple):
    returned: Any
    gradient: Tensor
    events: str  # F and B for the passes, and S for a send
    most_kept: int  # micro-batches whose activations autograd held at once


class _Saved:
    def __init__(self, tensor: Tensor, number: int) -> None:
        self.tensor, self.number = tensor.detach(), number


class _Watched(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers, self.events, self.most_kept = layers, "", 0
        self.saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def note(self, letter: str) -> None:
        self.events += letter

    def forward(self, x: Tensor) -> Tensor:
        def keep(tensor: Tensor) -> _Saved:
            self.saved.add(saved := _Saved(tensor, len(self.events)))
            return saved

        self.note("F")
        # The layers save `x` itself, so an answer that reuses its buffer gets wrong gradients.
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved.tensor):
            output = self.layers(x)
        self.most_kept = max(self.most_kept, len({saved.number for saved in self.saved}))
        if output.requires_grad:
            output.register_hook(lambda _: self.note("B"))
        return output


def run_stage(answer: Answer, role: Role) -> Seen:
    forbid("torch.distributed.pipelining:PipelineStage")
    stage = _Watched(role.layers)

    def noting(send: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            stage.note("S")
            return send(*args, **kwargs)

        return noted

    first = [] if role.order is None else [role.order]
    with patched("torch.distributed:ProcessGroup.send", noting):
        neighbours = role.previous, role.following
        returned = answer(*first, stage, role.batches, CRITERION, SHAPE, *neighbours)
    return Seen(returned, gradient_of(stage), stage.events, stage.most_kept)
