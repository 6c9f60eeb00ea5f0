"""The part of the record that comes in every step: DDP's buckets, and its wait for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ddplab.instrument import torch_private
from ddplab.instrument.hooks import Watcher
from ddplab.instrument.torch_private import backward_pass, unbox_group
from ddplab.trace.events import Call, Group, Resumed, SourceLine, Waiting

# What differs between a call and its repetitions.
REPEATED_FIELDS = ("index", "position", "synced_steps", "start")


@dataclass(eq=False)
class Membership:
    """This rank's place in one group. `position` counts the collectives that it has made there."""

    group: Group
    position: int = 0


@dataclass(eq=False)
class Bucket:
    """An all-reduce that DDP repeats in every step, and two ways to report it again."""

    member: Membership
    call: Call
    send: Callable[..., None]
    send_soon: Callable[..., None]


class GradientSync:
    """Follows the backward passes in which DDP synchronises gradients, for the recorder."""

    def __init__(
        self,
        recorder: Watcher,
        indices: Iterator[int],
        now: Callable[[], float],
        site: Callable[[], SourceLine | None],
    ) -> None:
        self.steps = 0  # such passes so far
        self.indices: list[int] = []  # of the latest one's calls
        self.buckets: list[Bucket] = []  # those of them that DDP's own code made
        self._send, self._all_indices, self._now, self._site = recorder.send, indices, now, site
        self._pass, self._site_id = -1, 0
        self._known: dict[tuple[Any, ...], Bucket] = {}
        self._send_waiting = recorder.send.shorthand(Waiting((), 0), "indices", "time")
        self.send_resumed = recorder.send.shorthand(Resumed(0), "time", soon=True)
        self._before_ddp_waits = recorder.guarded(self._note_wait)
        self._after_ddp_waits = recorder.guarded(lambda: self.send_resumed(now()))

    def note_pass(self) -> bool:
        """Arrange to report DDP's wait at the end of this backward pass. False outside one.

        DDP waits in a callback that it queues after its last bucket. Ours is queued first, and
        queues another, so the pair brackets that wait.
        """
        current = backward_pass()
        if current not in (-1, self._pass):
            self._pass, self._site_id = current, id(self._site())
            self.steps += 1
            self.indices, self.buckets = [], []
            torch_private.after_backward(self._before_ddp_waits)
        return current != -1

    def _note_wait(self) -> None:
        self._send_waiting(tuple(self.indices), self._now())
        torch_private.after_backward(self._after_ddp_waits)

    def take_over_pass(self, indices: list[int]) -> None:
        """Go on with the present backward pass, of which these buckets are reported already."""
        if indices and self.note_pass():
            self.steps -= 1
            self.indices = list(indices)

    def note_bucket(
        self, arguments: dict[str, Any], member: Membership, call: Call, send: Callable[..., None]
    ) -> None:
        """Remember a bucket that the recorder has reported in full."""
        key = self._key(arguments["tensors"][0], arguments["process_group"])
        if key not in self._known:
            soon = self._send.shorthand(call, *REPEATED_FIELDS, soon=True)
            self._known[key] = Bucket(member, call, send, soon)
        self.buckets.append(self._known[key])

    def report_if_known(self, tensor: Any, boxed_group: Any) -> bool:
        """The short way to report a bucket, which reads neither the stack nor the arguments."""
        if not self.note_pass() or not (known := self._known.get(self._key(tensor, boxed_group))):
            return False
        self.buckets.append(known)
        self.indices.append(index := next(self._all_indices))
        known.member.position += 1
        known.send(index, known.member.position, self.steps, self._now())
        return True

    def _key(self, tensor: Any, boxed_group: Any) -> tuple[Any, ...]:
        return self._site_id, unbox_group(boxed_group), tensor.numel(), tensor.dtype
