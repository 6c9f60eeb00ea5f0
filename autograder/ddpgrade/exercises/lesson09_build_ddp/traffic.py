"""When a wrapper may communicate, and how much. Each rule judges one rank's one step."""

import math
from dataclasses import dataclass

from ddpgrade.exercises.lesson09_build_ddp.network import Moment, Transfer
from ddpgrade.exercises.lesson09_build_ddp.task import Task
from ddpgrade.exercises.lesson09_build_ddp.training import Report
from ddpgrade.kit import Wrong
from ddpgrade.kit.words import counted
from ddplab.trace.events import Call

_BACKWARD = ("backward", "last layer")
_OUTSIDE = ("forward", "finish", "update")
# PyTorch's DDP broadcasts buffers in every step, so a student's may too.
_ALLOWED = ("all_reduce", "all_reduce_coalesced", "broadcast", "barrier")


@dataclass(frozen=True)
class Traffic:
    task: Task
    report: Report
    rank: int
    step: int

    def __str__(self) -> str:
        return f"In step {self.step}, rank {self.rank}"

    def calls(self, *parts: str) -> list[Call]:
        return [call for part in parts for call in self.report.calls[Moment(self.step, part)]]

    def reductions(self, *parts: str) -> list[Call]:
        return [call for call in self.calls(*parts) if call.op.startswith("all_reduce")]

    @property
    def transfers(self) -> list[Transfer]:
        return [each for each in self.report.transfers if each.started.step == self.step]


def quiet_until_finish(traffic: Traffic) -> None:
    if calls := traffic.calls(*_BACKWARD):
        raise Wrong(
            "it communicates during backward().",
            f"{traffic} called {calls[0].op} there. This wrapper leaves that to "
            "finish_gradient_sync(); hooks come in the next exercise.",
        )


def sends_in_finish(traffic: Traffic) -> None:
    if len(traffic.task.models) > 1 and not traffic.calls("finish"):
        raise Wrong(
            "finish_gradient_sync() sends nothing.",
            f"{traffic} made no call there, so it keeps its own gradients.",
        )


def quiet_in_no_sync(traffic: Traffic) -> None:
    if calls := traffic.calls("no_sync"):
        raise Wrong(
            "it communicates under no_sync().",
            f"{traffic} made {counted(len(calls), 'call')} between entering the "
            f"block and leaving it, beginning with {calls[0].op}. There must be none.",
        )


def resumes_after_no_sync(traffic: Traffic) -> None:
    if traffic.calls(*_BACKWARD, *_OUTSIDE):
        return
    if traffic.task.steps[traffic.step - 1].after_error:
        raise Wrong(
            "an exception inside no_sync() leaves communication switched off.",
            f"{traffic} caught one outside the block, and then sent nothing in an ordinary pass.",
        )
    raise Wrong(
        "the pass after no_sync() sends nothing.",
        f"{traffic} made no call outside the block. Is the switch set back? Did the passes "
        "inside the block upset a count of ready gradients?",
    )


def starts_in_backward(traffic: Traffic) -> None:
    if any(each.from_thread for each in traffic.report.transfers):
        raise Wrong(
            "it communicates from a thread of its own.",
            "Then nothing says when a call starts. async_op=True needs no thread.",
        )
    during, outside = traffic.reductions(*_BACKWARD), traffic.reductions(*_OUTSIDE)
    if others := [call for call in traffic.calls(*_BACKWARD) if call not in during]:
        seen = f"{traffic} called {others[0].op} there. It should only start all-reduces."
        raise Wrong("it makes another kind of call during backward().", seen)
    if others := [call for call in traffic.calls(*_OUTSIDE) if call.op not in _ALLOWED]:
        seen = f"{traffic} called {others[0].op}. The gradients must travel by all_reduce alone."
        raise Wrong("it communicates outside the backward pass, where nothing overlaps.", seen)
    if len(during + outside) > sum(each.op == "all_reduce" for each in traffic.transfers):
        raise Wrong(
            "it leaves the reductions to PyTorch's own machinery.",
            "Start them yourself, with dist.all_reduce, and keep the handles.",
        )
    if outside:
        raise Wrong(
            "it reduces outside the backward pass, where nothing overlaps.",
            f"{traffic} started {len(outside)} of its {len(during + outside)} all-reduces outside "
            "backward(). finish_gradient_sync() should find them all under way.",
        )
    if not during:
        raise Wrong(
            "no all-reduce is started.",
            f"{traffic} made none. Are the hooks in place, and do they reach the call?",
        )


def waits_only_in_finish(traffic: Traffic) -> None:
    early = [
        each
        for each in traffic.transfers
        if each.op == "all_reduce" and each.waited and each.waited.in_backward
        if each.waited.step == traffic.step
    ]
    if any(each.blocking for each in early):
        raise Wrong(
            "a blocking all-reduce holds up the backward pass.",
            f"{traffic} called all_reduce without async_op=True, so backward() stood still until "
            "the result was in.",
        )
    if early:
        raise Wrong(
            "it waits during the backward pass.",
            f"{traffic} waited for {len(early)} of its asynchronous all-reduces before backward() "
            "returned, which blocks just the same. Keep the handles for finish_gradient_sync().",
        )


def starts_early(traffic: Traffic) -> None:
    if not traffic.reductions("backward"):
        raise Wrong(
            "nothing is sent until the backward pass is all but over.",
            f"{traffic} had the gradients of four layers, and only one to go, and had still "
            "started no all-reduce. That leaves no work to overlap with.",
        )


def sends_each_gradient_once(traffic: Traffic) -> None:
    sent = sum(math.prod(shape) for call in traffic.reductions(*_BACKWARD) for shape in call.shapes)
    needed = sum(gradient.numel() for gradient in traffic.task.gradients)
    seen = f"{traffic} all-reduced {sent} numbers, and the gradients have {needed}."
    if sent - needed == traffic.task.models[0].tied.weight.numel():
        advice = "Two layers share one weight. It is one parameter, with one gradient."
        raise Wrong("a tied weight is reduced twice.", seen, advice)
    if sent > needed:
        advice = "Send each once, and nothing for frozen parameters."
        if traffic.step > 1:
            advice = (
                "Are hooks added every step? Is a .grad taken for ready because it isn't None? "
                "zero_grad(set_to_none=False) leaves zeros there."
            )
        raise Wrong("it sends more than the gradients.", seen, advice)
    if sent < needed:
        advice = "Look for a hook that is missing, or a bucket that never counts as full."
        raise Wrong("some gradients are never sent.", seen, advice)


def waits_before_use(traffic: Traffic) -> None:
    transfers = traffic.transfers
    if late := [t for t in transfers if not t.waited or t.waited.step > traffic.step]:
        raise Wrong(
            "it doesn't wait for every call that it starts.",
            f"{traffic} returned from finish_gradient_sync() without waiting for {len(late)} of "
            f"{len(transfers)}. The optimizer would get whatever had arrived by then.",
        )
    if any(each.touched for each in transfers):
        raise Wrong(
            "it changes a tensor that is still on its way.",
            f"{traffic} wrote to one between the call and its wait(). The result would depend on "
            "the speed of the network. Divide before the call, or after the wait.",
        )


def fills_buckets(traffic: Traffic, cap: int) -> None:
    sizes = [gradient.nbytes for gradient in traffic.task.gradients]
    buckets = [call.bytes for call in traffic.reductions(*_BACKWARD)]
    if over := [size for size in buckets if size > cap and size not in sizes]:
        raise Wrong(
            "a bucket is over the cap.",
            f"{traffic} all-reduced {over[0]} bytes at once, with a cap of {cap}. Only a single "
            "gradient may exceed it. The cap counts bytes, not elements.",
        )
    # If no bucket had room for the next, each pair holds more than the cap, in any order.
    if len(buckets) // 2 * cap >= sum(sizes):
        raise Wrong(
            "the buckets are not filled.",
            f"{traffic} made {len(buckets)} all-reduces for {len(sizes)} gradients of "
            f"{sum(sizes)} bytes in all, with a cap of {cap}. Fewer would do.",
        )


def sends_full_buckets(traffic: Traffic, cap: int) -> None:
    # Whatever the plan, the one gradient over the cap fills a bucket, and it is the head's.
    if late := [call.bytes for call in traffic.reductions("last layer") if call.bytes > cap]:
        raise Wrong(
            "a full bucket is held back.",
            f"{traffic} had a gradient of {late[0]} bytes, a bucket by itself, at the start of the "
            "backward pass, and sent it only at the end. Send each bucket as soon as it is full.",
        )
