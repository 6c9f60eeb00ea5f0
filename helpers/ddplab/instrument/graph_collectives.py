"""Reports collectives that autograd doesn't know of, in the middle of a graph that it then runs.

Autograd numbers its nodes as it makes them. Only those numbers are kept, and never a node.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.patching import find
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.tripwire import tensors_in
from ddplab.trace.events import POINT_TO_POINT, Call
from ddplab.trace.misuse import Followed, InGraph

_CALLS_OF_A_LINE = 64
_PASSES_OF_A_LINE = 4
_MOST_NODES = 100_000
_next_node_number: Callable[[], int] = find("torch:_C._autograd._get_sequence_nr")


class _Given(NamedTuple):
    """A call that was given a tensor of the graph."""

    call: Call
    node: int  # the one that made the tensor
    first_later_node: int
    in_place: bool


class GraphWatcher(Watcher):
    """Compares each line's first calls with the graph of the backward pass that follows."""

    part = "collectives in the autograd graph"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site = recorder.site
        self._listening = listeners.before_backward
        self._on_backward = self.guarded(self._backward)
        self._calls: Counter[int] = Counter()  # by the id of the site, which `Sites` keeps
        self._passes: Counter[int] = Counter()
        self._given: list[_Given] = []
        self._lines_before: set[int] = set()  # with such a call before the previous pass
        self._first_node_of_step = 0
        listeners.call.append(self.guarded(self._call))

    def _call(self, call: Call, arguments: dict[str, Any], work: Any) -> None:
        line = id(call.site)
        # A differentiable collective makes its call with gradients off. A pipeline that sends
        # activations passes their gradients back by hand.
        if self._calls[line] >= _CALLS_OF_A_LINE or not torch.is_grad_enabled():
            return
        if call.in_backward or call.op in POINT_TO_POINT or not call.shapes:
            return
        self._calls[line] += 1
        if self._calls[line] == 1:
            self.send.soon(Followed("backward", call.site))
        given = [value for name, value in arguments.items() if not name.startswith("output")]
        for tensor in tensors_in(given):
            if (node := _node_of(tensor)) is not None:
                self._given.append(_Given(call, node, _next_node_number(), "tensors" in arguments))
                if self._on_backward not in self._listening:
                    self._listening.append(self._on_backward)

    def _backward(self, roots: Sequence[Any]) -> None:
        given, self._given = self._given, []
        if not given:
            drop(self._listening, self._on_backward)
        nodes = _node_numbers(roots) if given else set()
        oldest, newest = min(nodes, default=0), max(nodes, default=0)
        found: dict[int, InGraph] = {}
        lines = set()
        for call, node, first_later_node, in_place in given:
            line = id(call.site)
            if in_place and node in nodes:
                found[line] = InGraph(call.op, call.site, "through", self._site())
            elif not in_place and first_later_node <= newest and node >= self._first_node_of_step:
                # The loss was computed after the call. Either its forward pass had begun before
                # it, or the call comes in step after step, which an evaluation's doesn't.
                lines.add(line)
                if oldest < first_later_node or line in self._lines_before:
                    found[line] = InGraph(call.op, call.site, "around", self._site())
        for line in {id(each.call.site) for each in given}:
            self._passes[line] += 1
            if line in found or self._passes[line] >= _PASSES_OF_A_LINE:
                self._calls[line] = _CALLS_OF_A_LINE
        self._lines_before, self._first_node_of_step = lines, _next_node_number()
        for event in found.values():
            self.send(event)


def _node_of(tensor: torch.Tensor) -> int | None:
    try:
        node = tensor.grad_fn if tensor.requires_grad else None
    except RuntimeError:  # some views have none to give once their base has changed
        return None
    return None if node is None else node._sequence_nr()


def _node_numbers(roots: Sequence[Any]) -> set[int]:
    """The numbers of the operations that a backward pass from these tensors runs through."""
    ahead = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen: set[Any] = set()
    while ahead and len(seen) < _MOST_NODES:
        if (node := ahead.pop()) is not None and node not in seen:
            seen.add(node)
            ahead += [following for following, _ in node.next_functions]
    return {node._sequence_nr() for node in seen if node.next_functions}
