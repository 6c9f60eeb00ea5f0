"""A communication hook: the right gradients, in half the bytes, without stopping backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddplab.trace.events import Call

_PARTS = 3
_SCALES = (1.0, 1e6, 1e-10)  # one for each step; float16 has no room for the last two


class HookWaits(Exception):
    """The hook blocked on a collective that wasn't complete."""


class HookReturnsNoFuture(Exception):
    """The message says what it returned instead."""


class Weights(nn.Module):
    """Each row of the input is the gradient of one parameter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows = nn.ParameterList(torch.zeros(width) for _ in range(_PARTS))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (torch.stack(list(self.rows)) * inputs).sum()


@contextmanager
def _no_waiting(kind: Any, is_done: str) -> Iterator[None]:
    wait = kind.wait

    def guarded(handle: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(handle, is_done)():
            raise HookWaits
        return wait(handle, *args, **kwargs)

    kind.wait = guarded
    try:
        yield
    finally:
        kind.wait = wait


def _train(answer: Answer, steps: list[torch.Tensor]) -> list[torch.Tensor]:
    gate = dist.new_group()
    future_type = torch.futures.Future.__mro__[1]  # what `get_future` and `then` return

    def hook(state: None, bucket: dist.GradBucket):  # type: ignore[no-untyped-def]
        # The others are held back until rank 0's hook returns, so its all-reduce can't be
        # complete by luck, and any wait for it is one that would stop backward.
        if dist.get_rank() > 0:
            dist.barrier(gate)
            return answer(state, bucket)
        with _no_waiting(dist.Work, "is_completed"), _no_waiting(future_type, "done"):
            future = answer(state, bucket)
        if not isinstance(future, future_type):
            raise HookReturnsNoFuture(type(future).__name__)
        dist.barrier(gate)
        return future

    weights = Weights(steps[0].shape[-1])
    model = DistributedDataParallel(weights, bucket_cap_mb=1e-5)
    model.register_comm_hook(None, hook)
    gradients = []
    for by_rank in steps:
        model.zero_grad()
        model(by_rank[dist.get_rank()]).backward()
        gradients.append(torch.stack([row.grad for row in weights.rows]))
    return gradients


def _explain(error: LaunchError) -> Wrong | None:
    text = str(error)
    if HookWaits.__name__ in text:
        return Wrong(
            "the hook waits for the all-reduce.",
            "Backward stands still until the hook returns, so nothing would overlap.",
            "Start the collective, and leave what comes after it to the future.",
        )
    if HookReturnsNoFuture.__name__ in text:
        kind = text.partition(f"{HookReturnsNoFuture.__name__}: ")[2].split()[0]
        return Wrong("the hook must return a future.", f"It returned a {kind}.")
    if "expected the hook result is a PyObject" in text or "Unable to cast" in text:
        return Wrong(
            "the future must hold one tensor.",
            "A collective's own future holds a list, and the future from `then` holds whatever "
            "its function returns.",
        )
    if cause := text.partition("error when running the callback: ")[2]:
        return Wrong(
            "the function that you gave to `then` raises an error.",
            cause.splitlines()[0],
            "That function is called with a future, and a collective's future holds a list.",
        )
    return None


@exercise(
    hints=[
        "There are two halves. Before the all-reduce: make a smaller copy of bucket.buffer(). "
        "After it: turn the sum into what DDP expects. Where does the second half go?",
        "Start the all_reduce with async_op=True, and return its get_future().then(finish). DDP "
        "doesn't divide by the world size once it has a hook.",
        "Reduce buffer.to(torch.bfloat16). In finish(future), future.value()[0] is the sum: "
        "return it as float32, divided by the world size.",
    ],
)
def bf16_hook(trial: Trial) -> None:
    shape = (trial.world_size, _PARTS, trial.randint(20, 40))
    own = torch.arange(1, trial.world_size + 1).view(-1, 1, 1)
    signs = trial.randn(*shape[1:]).sign()  # shared, so that no sum is lost to cancellation
    steps = [scale * signs * (own + trial.randn(*shape).abs()) for scale in _SCALES]
    run = trial.run(_train, steps, explain=_explain)
    for rank, (calls, gradients) in enumerate(zip(run.trace, run.results, strict=True)):
        _judge_traffic(rank, calls, sum(step[rank].numel() for step in steps))
        for by_rank, got in zip(steps, gradients, strict=True):
            _judge_gradient(rank, by_rank, got)


def _judge_traffic(rank: int, calls: list[Call], numbers: int) -> None:
    sent = [call for call in calls if call.in_backward and call.group.name == "0"]
    if not sent:
        raise Wrong("nothing is sent.", "With a hook, DDP makes no all-reduce of its own.")
    for call in sent:
        if (call.op, call.dtype) != ("all_reduce", "bfloat16"):
            raise Wrong(
                f"it makes an {call.op} of {call.dtype}, not an all_reduce of bfloat16."
                if call.op.startswith("all")
                else f"it makes a {call.op}, not an all_reduce of bfloat16.",
                f"Rank {rank} made that call at {call.site}.",
            )
    if (total := sum(call.bytes for call in sent)) != 2 * numbers:
        raise Wrong(
            "each gradient must be sent exactly once.",
            f"For {numbers} numbers of 2 bytes, rank {rank} all-reduced {total} bytes.",
        )


def _judge_gradient(rank: int, by_rank: torch.Tensor, got: torch.Tensor) -> None:
    def near(value: torch.Tensor) -> bool:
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
        raise Wrong(
            "a rank keeps its own gradients.",
            seen,
            "The all-reduce wrote into the bfloat16 copy. What does the future hold?",
        )
    raise Wrong("the gradients are not the mean over the ranks.", seen)
