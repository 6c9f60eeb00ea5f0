"""Reports the first NaN or infinity in a rank's training, and whether it reached the parameters."""

import math
import weakref
from collections.abc import Sequence
from ctypes import c_float
from dataclasses import replace
from typing import Any, Literal

import torch

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.schedule import next_examined
from ddplab.trace.observations import NotFinite


class NotFiniteWatcher(Watcher):
    """Looks at every loss, and in examined steps at the gradients before DDP averages them.

    Values on a GPU are kept until the next examined step, so that the rank waits for it only then.
    """

    part = "NaNs"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._site, self._listeners = recorder.site, listeners
        self._passes = self._steps = self._next_look = 0
        self._bad_losses_in_a_row = 0
        self._suspect: NotFinite | None = None
        self._cautioned = False
        self._unread: list[tuple[int, Literal["loss", "gradient"], torch.Tensor]] = []
        self._last_looks: list[weakref.finalize] = []  # at each optimizer's parameters
        self._on_bucket = self.guarded(self._note_bucket)
        listeners.before_backward.append(self.guarded(self._note_loss))
        listeners.after_step.append(self.guarded(self._after_step))

    def _step(self) -> int:
        """The step that is under way. Without an optimizer, each backward pass counts as one."""
        return self._steps + 1 if self._steps else self._passes

    def _note_loss(self, roots: Sequence[Any]) -> None:
        self._passes += 1
        if self._passes >= self._next_look:
            self._begin_or_end_examined_pass()
        if type(loss := roots[0]) is not torch.Tensor or loss.numel() != 1:
            return
        # `item` would take a tenth of a millisecond here, where the caches are cold.
        is_plain = loss.dtype is torch.float32 and loss.is_cpu
        if is_plain and math.isfinite(c_float.from_address(loss.data_ptr()).value):
            self._bad_losses_in_a_row = 0
        else:
            self._note("loss", loss)

    def _begin_or_end_examined_pass(self) -> None:
        drop(self._listeners.bucket, self._on_bucket)
        self._next_look = next_examined(self._passes)
        if self._passes == self._next_look:
            self._read()
            if not torch_private.is_traced():
                self._listeners.bucket.append(self._on_bucket)

    def _note_bucket(self, bucket: torch.Tensor) -> None:
        if checksums.is_readable(bucket) and bucket.is_floating_point():
            self._note("gradient", bucket.max())  # a NaN anywhere is the maximum

    def _note(self, what: Literal["loss", "gradient"], value: torch.Tensor) -> None:
        if _can_read_at_once(value):
            self._judge(self._step(), what, value.item())
        elif checksums.is_ordinary(value):
            self._unread.append((self._step(), what, value.detach().reshape(()).clone()))

    def _read(self) -> None:
        if self._unread and not torch_private.is_traced():
            unread, self._unread = self._unread, []
            device = unread[0][2].device
            values = torch.stack([value.to(device, torch.float32) for _, _, value in unread])
            for (step, what, _), value in zip(unread, values.tolist(), strict=True):
                self._judge(step, what, value)

    def _judge(self, step: int, what: Literal["loss", "gradient"], value: float) -> None:
        is_bad = not math.isfinite(value)
        if what == "loss":
            self._bad_losses_in_a_row = self._bad_losses_in_a_row + 1 if is_bad else 0
        # GradScaler skips a step whose gradients overflow, so a later one takes its place.
        overflow = self._suspect and self._suspect.what == "gradient" and self._suspect.step == step
        if is_bad and (overflow or not self._suspect):
            self._suspect = NotFinite(step, what, self._site(), lasting=False)

    def _after_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        if step > self._steps:
            self._steps = step
        if step == 1:
            look = weakref.finalize(optimizer, self.guarded(self._look), optimizer.param_groups)
            look.atexit = False
            self._last_looks = [each for each in (*self._last_looks, look) if each.alive]
        if self._suspect and not torch_private.is_traced():
            self._settle(self._suspect, _has_nan(optimizer.param_groups))

    def _settle(self, suspect: NotFinite, lasting: bool) -> None:
        if lasting or (suspect.what == "loss" and not self._cautioned):
            self.send(replace(suspect, lasting=lasting))
            self._cautioned = True
        self._suspect = None
        self.is_on = not lasting
        drop(self._listeners.bucket, self._on_bucket)

    def _look(self, groups: list[dict[str, Any]]) -> None:
        """No later loss will show what an optimizer's last step did."""
        self._read()
        if not torch_private.is_traced() and _has_nan(groups):
            self._settle(self._suspect or NotFinite(self._steps, "parameters", None, True), True)

    def close(self) -> None:
        for look in self._last_looks:
            look()
        self._read()
        if self._suspect:
            self._settle(self._suspect, not self._steps and self._bad_losses_in_a_row > 1)


def _can_read_at_once(value: torch.Tensor) -> bool:
    return torch_private.is_in_host_memory(value) and not torch_private.is_traced()


def _has_nan(groups: list[dict[str, Any]]) -> bool:
    stepped = (tensor for group in groups for tensor in group["params"])
    tensors = filter(checksums.is_readable, map(torch_private.local_part, stepped))
    largest = [tensor.detach().max().float() for tensor in tensors if tensor.is_floating_point()]
    if not largest:
        return False
    values = torch.stack([value.to(largest[0].device) for value in largest]).tolist()
    return not all(value < math.inf for value in values)
