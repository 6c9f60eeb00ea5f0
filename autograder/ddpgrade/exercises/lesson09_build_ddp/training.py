"""Trains with a student's wrapper, and sorts each rank's trace by where in a step it stood."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.exercises.lesson09_build_ddp.network import Moment, Network, Transfer
from ddpgrade.exercises.lesson09_build_ddp.task import (
    GAIN,
    LEARNING_RATE,
    Named,
    Task,
    loss_of,
    state_of,
)
from ddpgrade.kit import Answer, Trial, Wrong, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import brief
from ddplab.trace.events import Call


@dataclass
class Report:
    """What one rank saw. `calls` is filled in afterwards, from its trace."""

    marks_group: str
    moments: list[Moment] = field(default_factory=list)
    unusable: Wrong | None = None
    start: Named = field(default_factory=dict)
    first_outputs: Tensor | None = None
    gradients: list[dict[str, Tensor | None]] = field(default_factory=list)  # by step
    transfers: list[Transfer] = field(default_factory=list)
    calls: dict[Moment, list[Call]] = field(default_factory=lambda: defaultdict(list))


class _SkippedBatch(Exception):
    """Raised inside `no_sync()`, as a training loop's own code might."""


def _raise_in_no_sync(wrapper: Any) -> None:
    with suppress(_SkippedBatch):
        with wrapper.no_sync():
            raise _SkippedBatch
        raise Wrong(
            "no_sync() swallows exceptions.",
            "The check raised one inside the block, and it never came out. A training loop would "
            "go on as if the pass had worked.",
        )


class _Loop:
    """One rank's training loop. It marks each part of a step in the trace."""

    def __init__(self) -> None:
        # A barrier on a group of one shows in the trace, and holds up nobody.
        self._marks = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        self._network = Network()
        self._step = 0
        self.report = Report(self._marks.group_name)

    def mark(self, part: str) -> None:
        self._network.moment = Moment(self._step, part)
        self.report.moments.append(self._network.moment)
        dist.barrier(self._marks)

    def train(self, wrapper: Any, task: Task) -> None:
        module = mine(task.models)
        self.report.start = {name: tensor.clone() for name, tensor in state_of(module).items()}
        module.first.register_forward_hook(self._watch_last_layer)
        optimizer = torch.optim.SGD(module.parameters(), lr=LEARNING_RATE)
        for self._step, step in enumerate(task.steps, 1):
            batches = iter(mine(task.batches[self._step - 1]))
            optimizer.zero_grad(set_to_none=self._step % 2 == 1)
            self.mark("no_sync")
            if step.after_error:
                _raise_in_no_sync(wrapper)
            for count in step.blocks:
                with wrapper.no_sync():
                    for _ in range(count):
                        self._forward(wrapper, next(batches)).backward()
            self.mark("forward")
            loss = self._forward(wrapper, next(batches))
            self.mark("backward")
            loss.backward()
            self.mark("finish")
            wrapper.finish_gradient_sync()
            self.mark("update")
            self.report.gradients.append(
                {
                    name: None if p.grad is None else p.grad.detach().clone()
                    for name, p in module.named_parameters()
                }
            )
            optimizer.step()
        self.report.transfers = self._network.transfers

    def _forward(self, wrapper: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        outputs = wrapper(*batch, gain=GAIN)
        if not isinstance(outputs, Tensor):
            seen = f"The module returned a tensor, and the wrapper returned {brief(outputs)}."
            raise Wrong("forward doesn't return the module's result.", seen)
        if self.report.first_outputs is None:
            self.report.first_outputs = outputs.detach().clone()
        return loss_of(outputs)

    def _watch_last_layer(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> None:
        """The first layer of the forward pass is the last of the backward pass."""
        if outputs.requires_grad and self._network.moment.part == "forward":
            outputs.register_hook(lambda _: self.mark("last layer"))


def _require_interface(wrapper: Any, module: nn.Module, task: Task) -> None:
    if not isinstance(wrapper, nn.Module):
        raise Wrong("the wrapper must be an nn.Module.", f"It is a {type(wrapper).__name__}.")
    if getattr(wrapper, "module", None) is not module:
        raise Wrong(
            "`.module` is not the module that it was given.",
            "Keep that very object, not a copy: the caller's optimizer may hold its parameters.",
        )
    needed = ["finish_gradient_sync"] + ["no_sync"] * any(step.blocks for step in task.steps)
    for name in needed:
        if callable(found := getattr(wrapper, name, None)):
            continue
        if callable(getattr(type(wrapper), name, None)):
            seen = f"self.{name} is {brief(found)}. Give that attribute another name."
            raise Wrong(f"an attribute hides the method {name}().", seen)
        raise Wrong(f"it has no method {name}().")


def _probe(answer: Answer, task: Task, *args: Any) -> Report:
    loop, module = _Loop(), mine(task.models)
    loop.mark("construction")
    wrapper = answer(module, *args)
    try:
        _require_interface(wrapper, module, task)
        loop.train(wrapper, task)
    except Wrong as wrong:
        loop.report.unusable = wrong
    return loop.report


def _explain(error: LaunchError) -> Wrong | None:
    text = str(error)
    if "keyword argument 'gain'" in text or ("forward() takes" in text and "TypeError" in text):
        return Wrong(
            "forward doesn't accept all of the module's arguments.",
            "The check called wrapper(inputs, offset, gain=...). A wrapper can't know what its "
            "module takes, so it must pass on whatever it gets.",
        )
    if "hook on a tensor that doesn't require" in text:
        return Wrong(
            "it puts a hook on a frozen parameter.",
            "A parameter with requires_grad=False gets no gradient, and PyTorch refuses the hook.",
        )
    if "'NoneType' object has no attribute 'wait'" in text:
        return Wrong(
            "a blocking call returns no handle.",
            "Without async_op=True, a collective waits for its result there and then, and returns "
            "None.",
        )
    if "NoneType" in text:
        return Wrong(
            "it raises an error, perhaps over a .grad that is None.",
            "A frozen parameter never gets one. The others get theirs one by one, and not always "
            "in the order in which they were declared.",
            *text.splitlines(),
        )
    return None


def train(trial: Trial, task: Task, *args: Any) -> list[Report]:
    """Each rank's report on `answer(module, *args)`."""
    run = trial.run(_probe, task, *args, explain=_explain)
    for report, calls in zip(run.results, run.trace, strict=True):
        if report.unusable:
            raise report.unusable
        if sum(call.group.name == report.marks_group for call in calls) != len(report.moments):
            raise Wrong("it makes far too many calls.", "A few steps took thousands of them.")
        marks = 0
        for call in calls:
            if call.group.name == report.marks_group:
                marks += 1
            else:
                report.calls[report.moments[marks - 1]].append(call)
    return run.results
