"""Training with a student's wrapper: the model, its batches, and the loop that each rank runs."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.exercises.lesson09_build_ddp.network import Moment, SlowNetwork, Transfer
from ddpgrade.kit import Answer, Trial, Wrong, mine
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect
from ddpgrade.kit.words import brief
from ddplab.trace.events import DDP_ORIGINS, Call

GAIN, LEARNING_RATE = 1.5, 0.05
_FEATURES, _ROWS = 5, 4

Named = dict[str, Tensor]
Arguments = tuple[Tensor, Tensor]  # of one forward pass: inputs and offset

_FIXED_SIGNATURE = (
    "forward doesn't accept all of the module's arguments.",
    "The check called wrapper(inputs, offset, gain=...). A wrapper can't know what its module "
    "takes, so it must pass on whatever it gets.",
)
_CRASHES = [
    Crash(raised("keyword argument 'gain'"), *_FIXED_SIGNATURE, show="nothing"),
    Crash([raised(TypeError), raised("forward() takes")], *_FIXED_SIGNATURE, show="nothing"),
    Crash(
        raised("hook on a tensor that doesn't require"),
        "it puts a hook on a frozen parameter.",
        "A parameter with requires_grad=False gets no gradient, and PyTorch refuses the hook.",
        show="nothing",
    ),
    Crash(
        raised("'NoneType' object has no attribute 'wait'"),
        "a blocking call returns no handle.",
        "Without async_op=True, a collective waits for its result there and then, and returns "
        "None.",
        show="nothing",
    ),
    Crash(
        raised("'NoneType' object is not an iterator", "not support the context manager protocol"),
        "a `with` statement gets no context manager.",
        "no_sync() needs both the @contextmanager above it and a `yield`.",
    ),
    Crash(
        raised("NoneType"),
        "it raises an error, perhaps over a .grad that is None.",
        given="A frozen parameter never gets one. The others get theirs one by one, and not always "
        "in the order in which they were declared.",
        show="all",
    ),
]


class AwkwardModel(nn.Module):
    """Frozen and tied weights, layers declared out of order, and buffers of two dtypes.

    One of the buffers isn't persistent, so `state_dict()` leaves it out.
    """

    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(_FEATURES, width).requires_grad_(False)
        self.first, self.third, self.second, self.tied = (nn.Linear(width, width) for _ in range(4))
        self.tied.weight = self.first.weight
        self.head = nn.Linear(width, 3 * width + 1)
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.head.register_buffer("seen", torch.tensor(0))

    def forward(self, inputs: Tensor, offset: Tensor, *, gain: float = 1.0) -> Tensor:
        hidden = self.frozen(inputs) + self.shift
        for layer in (self.first, self.second, self.third, self.tied):
            hidden = layer(hidden).tanh()
        return gain * self.head(hidden) + offset


def state_of(model: nn.Module) -> Named:
    return {name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())}


def loss_of(outputs: Tensor) -> Tensor:
    return outputs.square().mean()


class StepPlan(NamedTuple):
    """What a step consists of: any `no_sync()` blocks, and then one ordinary pass."""

    blocks: tuple[int, ...] = ()  # the number of passes in each
    after_error: bool = False  # an exception has just left a `no_sync()` block


class WrapperWorkload:
    """What the ranks train: a model each, different in every tensor, and their batches."""

    def __init__(self, trial: Trial, steps: Sequence[StepPlan] = (StepPlan(),) * 4) -> None:
        width, self.steps = trial.randint(6, 9), steps
        self.dtype = torch.float64 if trial.world_size % 2 else torch.float32
        self.models = [AwkwardModel(width).to(self.dtype) for _ in trial.ranks]

        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, generator=trial.generator)

        for rank, model in enumerate(self.models):
            for tensor in state_of(model).values():
                if tensor.is_floating_point():
                    tensor.copy_(0.4 * randn(*tensor.shape))
                else:
                    tensor.fill_(2**40 + 1 + rank)  # float32 would round it
        self.gradient_bytes = [p.nbytes for p in self.models[0].parameters() if p.requires_grad]

        def passes(step: StepPlan) -> list[Arguments]:
            count = sum(step.blocks) + 1
            return [(randn(_ROWS, _FEATURES), randn(_ROWS, 1)) for _ in range(count)]

        self.batches = [[passes(step) for _ in trial.ranks] for step in steps]


@dataclass
class WrapperLog:
    """What happened on one rank. `train` fills in `calls` afterwards, from its trace."""

    marks_group: str
    moments: list[Moment] = field(default_factory=list)
    unusable: Wrong | None = None
    start: Named = field(default_factory=dict)  # parameters and buffers, just after wrapping
    first_outputs: Tensor | None = None
    gradients: list[Named] = field(default_factory=list)  # by step; those that aren't None
    transfers: list[Transfer] = field(default_factory=list)
    calls: dict[Moment, list[Call]] = field(default_factory=dict)


def train(trial: Trial, workload: WrapperWorkload, *args: Any) -> list[WrapperLog]:
    """Train with `answer(module, *args)`, and sort each rank's calls by when it made them."""
    logs = trial.run(_wrap_and_train, workload, *args, crashes=_CRASHES).results
    for log, calls in zip(logs, trial.trace, strict=True):
        if log.unusable:
            raise log.unusable
        if any(call.origin in DDP_ORIGINS for call in calls):
            advice = "That is the class to be written here. Make the calls yourself."
            raise Wrong("it uses PyTorch's DistributedDataParallel.", advice)
        if sum(call.group.name == log.marks_group for call in calls) != len(log.moments):
            raise Wrong("it makes far too many calls.", "A few steps took thousands of them.")
        marks, log.calls = 0, defaultdict(list)
        for call in calls:
            if call.group.name == log.marks_group:
                marks += 1
            else:
                log.calls[log.moments[marks - 1]].append(call)
    return logs


def _wrap_and_train(answer: Answer, workload: WrapperWorkload, *args: Any) -> WrapperLog:
    loop, module = _TrainingLoop(), mine(workload.models)
    loop.mark("construction")
    wrapper = answer(module, *args)
    try:
        _judge_interface(wrapper, module, workload)
        loop.train(wrapper, module, workload)
    except Wrong as wrong:
        loop.log.unusable = wrong
    return loop.log


def _judge_interface(wrapper: Any, module: nn.Module, workload: WrapperWorkload) -> None:
    seen = f"It is a {type(wrapper).__name__}."
    expect(isinstance(wrapper, nn.Module), "the wrapper must be an nn.Module.", seen)
    if getattr(wrapper, "module", None) is not module:
        rule = "Keep that very object, not a copy: the caller's optimizer may hold its parameters."
        raise Wrong("`.module` is not the module that it was given.", rule)
    for name in ["finish_gradient_sync"] + ["no_sync"] * any(s.blocks for s in workload.steps):
        if not callable(found := getattr(wrapper, name, None)):
            expect(callable(getattr(type(wrapper), name, None)), f"it has no method {name}().")
            seen = f"self.{name} is {brief(found)}. Give that attribute another name."
            raise Wrong(f"an attribute hides the method {name}().", seen)


class _TrainingLoop:
    """One rank's training loop. It marks each part of a step in the trace."""

    def __init__(self) -> None:
        # A barrier on a group of one shows in the trace, and holds up nobody.
        self._marks = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        self._network = SlowNetwork()
        self._step = 0
        self.log = WrapperLog(self._marks.group_name)

    def mark(self, part: str) -> None:
        self._network.moment = Moment(self._step, part)
        self.log.moments.append(self._network.moment)
        dist.barrier(self._marks)

    def train(self, wrapper: Any, module: AwkwardModel, workload: WrapperWorkload) -> None:
        self.log.start = {name: tensor.clone() for name, tensor in state_of(module).items()}
        module.first.register_forward_hook(self._watch_last_layer)
        optimizer = torch.optim.SGD(module.parameters(), lr=LEARNING_RATE)
        for self._step, step in enumerate(workload.steps, 1):
            batches = iter(mine(workload.batches[self._step - 1]))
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
            found = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
            self.log.gradients.append({name: grad.detach().clone() for name, grad in found.items()})
            optimizer.step()
        self.log.transfers = self._network.transfers

    def _forward(self, wrapper: Any, batch: Arguments) -> Tensor:
        outputs = wrapper(*batch, gain=GAIN)
        seen = f"The module returned a tensor, and the wrapper returned {brief(outputs)}."
        expect(isinstance(outputs, Tensor), "forward doesn't return the module's result.", seen)
        if self.log.first_outputs is None:
            self.log.first_outputs = outputs.detach().clone()
        return loss_of(outputs)

    def _watch_last_layer(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> None:
        """The first layer of the forward pass is the last of the backward pass."""
        if outputs.requires_grad and self._network.moment.part == "forward":
            outputs.register_hook(lambda _: self.mark("last layer"))


class _SkippedBatch(Exception):
    """Raised inside `no_sync()`, as a training loop's own code might."""


def _raise_in_no_sync(wrapper: Any) -> None:
    with suppress(_SkippedBatch):
        with wrapper.no_sync():
            raise _SkippedBatch
        seen = "The check raised one inside the block, and it never came out."
        why = "A training loop would go on as if the pass had worked."
        raise Wrong("no_sync() swallows exceptions.", seen, why)
