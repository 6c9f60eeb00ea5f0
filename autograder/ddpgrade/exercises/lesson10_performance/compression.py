"""A communication hook: the right gradients, in half the bytes, without stopping backward."""

import threading
import traceback
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, Explainer, LaunchError, raised
from ddpgrade.kit.expect import expect
from ddplab.instrument.patching import find, patch, patched
from ddplab.trace.events import Call

_PARTS = 3
_DEFAULT_GROUP, _GATE = "0", "1"  # PyTorch names groups in the order of their creation
_SCALES = (1.0, 1e6, 1e-10)  # one for each step; float16 has no room for the last two


class HookWaits(Exception):
    """The hook blocked on a collective that wasn't complete."""


class HookIsPyTorchs(Exception):
    """One of PyTorch's own hooks was about to start the all-reduce."""


class HookReturnsNoFuture(Exception):
    """The message is the name of the type that it returned instead."""


def _no_future(error: LaunchError) -> Wrong | None:
    if (found := error.diagnosis.error) and found.type == HookReturnsNoFuture.__name__:
        return Wrong("the hook must return a future.", f"It returned a {found.message}.")
    return None


def _failed_callback(error: LaunchError) -> Wrong | None:
    found = error.diagnosis.error
    if found and (cause := found.message.partition("error when running the callback: ")[2]):
        mistake = "the function that you gave to `then` raises an error."
        advice = "That function is called with a future, and a collective's future holds a list."
        return Wrong(mistake, cause.splitlines()[0], advice)
    return None


_WAITS = Crash(
    raised(HookWaits, HookWaits.__name__),  # a callback's error comes inside a RuntimeError
    "the hook waits for the all-reduce.",
    "Backward stands still until the hook returns, so nothing would overlap.",
    "Start the collective, and leave what comes after it to the future.",
    show="nothing",
)
_BORROWS = Crash(
    raised(HookIsPyTorchs),
    "it calls one of PyTorch's own hooks.",
    "That is the function to be written here. Convert the gradients, and start the all-reduce.",
    show="nothing",
)
_NO_TENSOR = Crash(
    raised("expected the hook result is a PyObject", "Unable to cast"),
    "the future must hold one tensor.",
    "A collective's own future holds a list, and the future from `then` holds whatever its "
    "function returns.",
    show="nothing",
)


class Weights(nn.Module):
    """Each row of the input is the gradient of one parameter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows = nn.ParameterList(torch.zeros(width) for _ in range(_PARTS))

    def forward(self, inputs: Tensor) -> Tensor:
        return (torch.stack(list(self.rows)) * inputs).sum()


def _no_waiting(target: str, is_done: str) -> AbstractContextManager[None]:
    wait = find(target)

    def guarded(handle: Any, *args: Any, **kwargs: Any) -> Any:
        # Only backward's own thread holds it up. Callbacks run in others.
        if threading.current_thread() is threading.main_thread() and not getattr(handle, is_done)():
            raise HookWaits
        return wait(handle, *args, **kwargs)

    return patched(target, lambda _: guarded)


def _unless_borrowed(all_reduce: Any) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__", "").startswith("torch.distributed.algorithms."):
                raise HookIsPyTorchs
        return all_reduce(*args, **kwargs)

    return guarded


def _train(answer: Answer, steps: list[Tensor]) -> list[Tensor]:
    gate = dist.new_group()
    patch("torch.distributed:ProcessGroup.allreduce", _unless_borrowed)

    def hook(state: None, bucket: dist.GradBucket):  # type: ignore[no-untyped-def]
        # The others are held back until rank 0's hook returns, so its all-reduce can't be
        # complete by luck, and any wait for it is one that would stop backward.
        if dist.get_rank() > 0:
            dist.barrier(gate)
            return answer(state, bucket)
        with (
            _no_waiting("torch.distributed:Work.wait", "is_completed"),
            _no_waiting("torch:Future.wait", "done"),
        ):
            future = answer(state, bucket)
        if not isinstance(future, torch.Future):  # what `get_future` and `then` return
            raise HookReturnsNoFuture(type(future).__name__)
        dist.barrier(gate)
        return future

    weights = Weights(steps[0].shape[-1])
    model = DistributedDataParallel(weights, bucket_cap_mb=1e-5)
    model.register_comm_hook(None, hook)
    gradients = []
    for own in steps:
        model.zero_grad()
        model(own).backward()
        gradients.append(torch.stack([row.grad for row in weights.rows]))
    return gradients


@exercise(
    hints=[
        "There are two halves. Before the all-reduce: make a smaller copy of `bucket.buffer()`. "
        "After it: turn the sum into what DDP expects. Where does the second half go?",
        "Start the `all_reduce` with `async_op=True`, and return its `get_future().then(finish)`. "
        "DDP doesn't divide by the world size once it has a hook.",
        "Reduce `buffer.to(torch.bfloat16)`. In `finish(future)`, `future.value()[0]` is the sum: "
        "return it as float32, divided by the world size.",
    ],
)
def bf16_hook(trial: Trial) -> None:
    shape = (trial.world_size, _PARTS, trial.randint(20, 40))
    own = torch.arange(1, trial.world_size + 1).view(-1, 1, 1)
    signs = trial.randn(*shape[1:]).sign()  # shared, so that no sum is lost to cancellation
    steps = [scale * signs * (own + trial.randn(*shape).abs()) for scale in _SCALES]
    crashes: list[Explainer] = [_BORROWS, _WAITS, _no_future, _NO_TENSOR, _failed_callback]
    run = trial.run(
        _train, PerRank([s[rank] for s in steps] for rank in trial.ranks), crashes=crashes
    )
    for rank, gradients in enumerate(run.results):
        _judge_traffic(rank, run.trace[rank], sum(step[rank].numel() for step in steps))
        for by_rank, got in zip(steps, gradients, strict=True):
            _judge_gradient(rank, by_rank, got)


def _judge_traffic(rank: int, calls: list[Call], numbers: int) -> None:
    sent = [call for call in calls if call.in_backward and call.group.name != _GATE]
    expect(sent, "nothing is sent.", "With a hook, DDP makes no all-reduce of its own.")
    for call in sent:
        made = f"{call.op} of {call.dtype}" if call.dtype else call.op
        seen = f"Rank {rank} called {made} at {call.site}."
        expect(call.group.name == _DEFAULT_GROUP, "it doesn't use the default group.", seen)
        expect(call.op == "all_reduce", "it makes another call than an all_reduce.", seen)
        expect(call.dtype == "bfloat16", "what it sends isn't bfloat16.", seen)
    total = sum(call.bytes for call in sent)
    seen = f"For {numbers} numbers of 2 bytes, rank {rank} all-reduced {total} bytes."
    expect(total == 2 * numbers, "each gradient must be sent exactly once.", seen)


def _judge_gradient(rank: int, by_rank: Tensor, got: Tensor) -> None:
    def near(value: Tensor) -> bool:
        # Each addition in bfloat16 may be off by one part in 256.
        return torch.allclose(got, value, rtol=(len(by_rank) + 3) / 256, atol=0)

    mean, ranks = by_rank.mean(0), len(by_rank)
    if near(mean):
        return
    worst = int(((got - mean) / mean).abs().nan_to_num(torch.inf).argmax())
    given = ", ".join(f"{value:.3g}" for value in by_rank.flatten(1)[:, worst])
    seen = (
        f"The ranks' gradients of one weight were {given}, with mean {mean.flatten()[worst]:.3g}. "
        f"Rank {rank} ended with {got.flatten()[worst]:.3g}."
    )
    if near(mean * ranks):
        raise Wrong("the gradients are summed, not averaged.", seen, "DDP leaves that to the hook.")
    if near(mean / ranks):
        raise Wrong("it divides by the world size twice.", seen)
    if near(by_rank[rank]) or near(by_rank[rank] / ranks):
        advice = "The all-reduce wrote into the bfloat16 copy. What does the future hold?"
        raise Wrong("a rank keeps its own gradients.", seen, advice)
    raise Wrong("the gradients are not the mean over the ranks.", seen)
