"""Rules for when a wrapper may communicate, and how much."""

import math

import torch.nn.functional as F
from torch import Tensor

from ddpgrade.exercises.lesson09_build_ddp.network import BACKWARD, Moment, Transfer
from ddpgrade.exercises.lesson09_build_ddp.training import Named, WrapperLog, WrapperWorkload
from ddpgrade.kit import Wrong
from ddpgrade.kit.expect import expect
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import counted
from ddplab.trace.events import Call

_OUTSIDE = ("forward", "finish", "update")
# PyTorch's DDP broadcasts buffers in every step, so a student's may too.
_ALLOWED = ("all_reduce", "all_reduce_coalesced", "broadcast", "barrier")
_LAST_LAYER = ("first.weight", "first.bias")  # of the backward pass


class Traffic:
    """One rank's calls in one step. Each public method is a rule, and raises `Wrong` if broken.

    `gradients` are the rank's own in the step's last pass, as one process computes them.
    """

    def __init__(
        self, workload: WrapperWorkload, log: WrapperLog, rank: int, step: int, gradients: Named
    ) -> None:
        self.workload, self.log, self.step, self.gradients = workload, log, step, gradients
        self.transfers = [each for each in log.transfers if each.started.step == step]
        self.who = f"In step {step}, rank {rank}"

    def _calls(self, *parts: str) -> list[Call]:
        return [call for part in parts for call in self.log.calls[Moment(self.step, part)]]

    def _reductions(self, *parts: str) -> list[Call]:
        return [call for call in self._calls(*parts) if call.op.startswith("all_reduce")]

    def quiet_until_finish(self) -> None:
        if calls := self._calls(*BACKWARD):
            raise Wrong(
                "it communicates during backward().",
                f"{self.who} called {calls[0].op} there. This wrapper leaves that to "
                "finish_gradient_sync(); hooks come in the next exercise.",
            )

    def sends_in_finish(self) -> None:
        if len(self.workload.models) > 1 and not self._calls("finish"):
            seen = f"{self.who} made no call there, so it keeps its own gradients."
            raise Wrong("finish_gradient_sync() sends nothing.", seen)

    def quiet_in_no_sync(self) -> None:
        if calls := self._calls("no_sync"):
            raise Wrong(
                "it communicates under no_sync().",
                f"{self.who} made {counted(len(calls), 'call')} between entering the block and "
                f"leaving it, beginning with {calls[0].op}. There must be none.",
            )

    def resumes_after_no_sync(self) -> None:
        if self._calls(*BACKWARD, *_OUTSIDE):
            return
        if self.workload.steps[self.step - 1].after_error:
            raise Wrong(
                "an exception inside no_sync() leaves communication switched off.",
                f"{self.who} caught one outside the block, and then sent nothing in an ordinary "
                "pass.",
            )
        raise Wrong(
            "the pass after no_sync() sends nothing.",
            f"{self.who} made no call outside the block. Is the switch set back? Did the passes "
            "inside the block upset a count of ready gradients?",
        )

    def starts_in_backward(self) -> None:
        if any(each.from_thread for each in self.log.transfers):
            advice = "Then nothing says when a call starts. async_op=True needs no thread."
            raise Wrong("it communicates from a thread of its own.", advice)
        during, outside = self._reductions(*BACKWARD), self._reductions(*_OUTSIDE)
        if others := [call.op for call in self._calls(*BACKWARD) if call not in during]:
            seen = f"{self.who} called {others[0]} there. It should only start all-reduces."
            raise Wrong("it makes another kind of call during backward().", seen)
        if others := [call.op for call in self._calls(*_OUTSIDE) if call.op not in _ALLOWED]:
            seen = f"{self.who} called {others[0]}. The gradients must travel by all_reduce alone."
            raise Wrong("it communicates outside the backward pass, where nothing overlaps.", seen)
        total = len(during + outside)
        if total > sum(each.op == "all_reduce" for each in self.transfers):
            advice = "Start them yourself, with dist.all_reduce, and keep the handles."
            raise Wrong("it leaves the reductions to PyTorch's own machinery.", advice)
        if outside:
            raise Wrong(
                "it reduces outside the backward pass, where nothing overlaps.",
                f"{self.who} started {len(outside)} of its {total} all-reduces outside backward(). "
                "finish_gradient_sync() should find them all under way.",
            )
        seen = f"{self.who} made none. Are the hooks in place, and do they reach the call?"
        expect(during, "no all-reduce is started.", seen)

    def waits_only_in_finish(self) -> None:
        backward = [Moment(self.step, part) for part in BACKWARD]
        early = [t for t in self.transfers if t.op == "all_reduce" and t.waited in backward]
        if any(each.blocking for each in early):
            raise Wrong(
                "a blocking all-reduce holds up the backward pass.",
                f"{self.who} called all_reduce without async_op=True, so backward() stood still "
                "until the result was in.",
            )
        if early:
            raise Wrong(
                "it waits during the backward pass.",
                f"{self.who} waited for {len(early)} of its asynchronous all-reduces before "
                "backward() returned, which blocks just the same. Keep the handles for "
                "finish_gradient_sync().",
            )

    def starts_early(self) -> None:
        if not self._reductions("backward"):
            raise Wrong(
                "nothing is sent until the backward pass is all but over.",
                f"{self.who} had the gradients of four layers, and only one to go, and had still "
                "started no all-reduce. That leaves no work to overlap with.",
            )

    def holds_no_gradient_back(self) -> None:
        late = sum(math.prod(s) for call in self._reductions("last layer") for s in call.shapes)
        if held := max(late - sum(self.gradients[name].numel() for name in _LAST_LAYER), 0):
            raise Wrong(
                "some gradients are saved for the end of the backward pass.",
                f"{self.who} had only one layer to go, and had still not sent {held} numbers of "
                "the other layers' gradients. Send each as soon as it is complete.",
            )

    def sends_each_gradient_once(self) -> None:
        model = self.workload.models[0]
        sent = sum(math.prod(s) for call in self._reductions(*BACKWARD) for s in call.shapes)
        needed = sum(p.numel() for p in model.parameters() if p.requires_grad)
        seen = f"{self.who} all-reduced {sent} numbers, and the gradients have {needed}."
        if sent - needed == model.tied.weight.numel():
            advice = "Two layers share one weight. It is one parameter, with one gradient."
            raise Wrong("a tied weight is reduced twice.", seen, advice)
        advice = "Send each once, and nothing for frozen parameters."
        if self.step > 1:
            advice = (
                "Are hooks added every step? Is a .grad taken for ready because it isn't None? "
                "zero_grad(set_to_none=False) leaves zeros there."
            )
        expect(sent <= needed, "it sends more than the gradients.", seen, advice)
        advice = "Look for a hook that is missing, or a bucket that never counts as full."
        expect(sent >= needed, "some gradients are never sent.", seen, advice)

    def waits_before_use(self) -> None:
        if late := [t for t in self.transfers if not t.waited or t.waited.step > self.step]:
            raise Wrong(
                "it doesn't wait for every call that it starts.",
                f"{self.who} returned from finish_gradient_sync() without waiting for {len(late)} "
                f"of {len(self.transfers)}. The optimizer would get whatever had arrived by then.",
            )
        if any(each.touched for each in self.transfers):
            raise Wrong(
                "it changes a tensor that is still on its way.",
                f"{self.who} wrote to one between the call and its wait(). The result would depend "
                "on the speed of the network. Divide before the call, or after the wait.",
            )

    def fills_buckets(self, cap: int, enough: int) -> None:
        sizes = self.workload.gradient_bytes
        buckets = [call.bytes for call in self._reductions(*BACKWARD)]
        if over := [size for size in buckets if size > cap and size not in sizes]:
            seen = f"{self.who} all-reduced {over[0]} bytes at once, with a cap of {cap}."
            rule = "Only a single gradient may exceed it. The cap counts bytes, not elements."
            raise Wrong("a bucket is over the cap.", seen, rule)
        if len(buckets) > enough:
            raise Wrong(
                "the buckets are not filled.",
                f"{self.who} made {len(buckets)} all-reduces for {len(sizes)} gradients of "
                f"{sum(sizes)} bytes in all, with a cap of {cap}. {enough} would do.",
            )

    def sends_full_buckets(self) -> None:
        """Whatever the plan, a bucket without the last layer's gradients is full before it."""
        for each in self.transfers:
            if each.op != "all_reduce" or each.started.part != "last layer":
                continue
            if not any(_carries(each, self.gradients[name]) for name in _LAST_LAYER):
                raise Wrong(
                    "a full bucket is held back.",
                    f"{self.who} sent a bucket of {flat(each.values).nbytes} bytes at the end of "
                    "the backward pass, though it holds none of the last gradients to come. Send "
                    "each bucket as soon as it is full.",
                )


def _carries(transfer: Transfer, gradient: Tensor) -> bool:
    """Whether some stretch of what was sent is a multiple of this gradient."""
    values = flat(transfer.values).double()
    if len(values) < gradient.numel():
        return False
    stretches = values.unfold(0, gradient.numel(), 1)
    return bool(F.cosine_similarity(stretches, gradient.reshape(1, -1), eps=0).gt(0.999).any())
