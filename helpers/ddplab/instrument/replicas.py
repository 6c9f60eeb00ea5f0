"""Reports checksums of the models that a rank wraps in DDP, to be compared across ranks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.recorder import Membership, Recorder
from ddplab.trace.codec import Sender
from ddplab.trace.events import SourceLine
from ddplab.trace.observations import Checksums, Inputs, ModelId, Wrapped

_INPUTS_WATCHED = 8


class Replica:
    """This rank's copy of one model. It holds the parameters, but neither module nor wrapper."""

    def __init__(self, wrapper: DistributedDataParallel, member: Membership, send: Sender) -> None:
        named = {
            name: parameter
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        self.model: ModelId = (member.group, member.position)
        self.parameters = list(named.values())
        self.ids = set(map(id, self.parameters))
        self.inputs_seen = 0
        self._sums = [checksums.ParameterSum(parameter) for parameter in self.parameters]
        self._member = member
        self._send = send
        self._send_checksums = send.shorthand(
            Checksums(self.model, None, (), 0), "moment", "values", "steps", soon=True
        )
        self._send_after_step: dict[int, Callable[..., None]] = {}  # by the id of the step's site
        self._steps = 0
        self._syncs = 0
        self._synced = False
        self._steady = False
        self._unreported: tuple[int, bool, SourceLine | None] | None = None
        self._moment = (0, 0)
        self._after_step: tuple[int, tuple[int, ...]] | None = None
        send.soon(Wrapped(self.model, tuple(named)))

    def _values(self) -> tuple[int, ...]:
        return tuple([checksum() for checksum in self._sums])

    def _version(self) -> int:
        return sum(map(torch_private.version, self.parameters))

    def synced(self) -> None:
        """Report the parameters after a gradient sync, when they should be equal on every rank."""
        self.catch_up()
        version, values = self._after_step or (-1, ())
        self._steady = version == self._version()
        if not self._steady:
            values = self._values()
        self._after_step, self._synced = None, True
        self._send_checksums((self._member.position, 0), values, self._steps or self._syncs)
        self._syncs += 1

    def stepped(self, site: SourceLine | None) -> None:
        """Note an optimizer step. Its checksums are reported now, or by the next `catch_up`."""
        # Steps are named by the group's position, because under Join ranks take unequal numbers.
        position = self._member.position
        self._moment = (position, self._moment[1] + 1 if self._moment[0] == position else 1)
        self._steps += 1
        self._unreported, self._synced = (self._version(), self._synced, site), False
        # Where the loop leaves the parameters alone until the next backward pass, they are summed
        # in that one, while the rank would only be waiting for its gradients.
        if not self._steady:
            self.catch_up()
        self._steady = False

    def catch_up(self) -> None:
        """Report the parameters as the last step left them, unless they have changed since."""
        if not self._unreported:
            return
        (version, synced, site), self._unreported = self._unreported, None
        if version != self._version():
            return
        values = self._values()
        if id(site) not in self._send_after_step:
            make = Checksums(self.model, None, (), 0, site=site)
            self._send_after_step[id(site)] = self._send.shorthand(
                make, "moment", "values", "steps", "after_step", "synced", soon=True
            )
        self._send_after_step[id(site)](self._moment, values, self._steps, True, synced)
        self._after_step = (version, values)

    def close(self) -> None:
        self.catch_up()
        self._send_checksums(None, self._values(), self._steps)


class ReplicaObserver:
    """All of a rank's replicas, to which it passes on each forward pass, sync and step."""

    def __init__(self, recorder: Recorder, send: Sender) -> None:
        self._recorder = recorder
        self._send = send
        # By the wrapped module's id: training may go on through it when the wrapper is gone.
        self._by_module: dict[int, Replica] = {}
        self._armed: list[Replica] = []

    def add(self, wrapper: DistributedDataParallel) -> None:
        if member := self._recorder.membership(wrapper.process_group):
            key = id(wrapper.module)
            self._by_module[key] = Replica(wrapper, member, self._send)
            weakref.finalize(wrapper.module, self._close, key).atexit = False

    def _close(self, key: int) -> None:
        if replica := self._by_module.pop(key, None):
            replica.close()

    def close(self) -> None:
        for key in list(self._by_module):
            self._close(key)

    def catch_up(self) -> None:
        for replica in list(self._by_module.values()):
            replica.catch_up()

    def forward(self, wrapper: DistributedDataParallel, args: tuple[Any, ...]) -> None:
        replica = self._by_module.get(id(wrapper.module))
        if replica is None or not torch.is_grad_enabled():
            return
        if replica not in self._armed:
            self._armed.append(replica)
        if replica.inputs_seen < _INPUTS_WATCHED and wrapper.training:
            replica.inputs_seen += 1
            parts = checksums.columns(args)
            varied = parts and len(set(map(checksums.of_value, parts[0][:4]))) > 1
            value = hash(tuple(map(checksums.of_value, parts))) if varied else None
            self._send.soon(Inputs(replica.model, value, self._recorder.site()))

    def synced(self) -> ModelId | None:
        """Note a backward pass in which DDP reduced gradients, and return for which model."""
        armed, self._armed = self._armed, []
        for replica in armed:
            replica.synced()
        return armed[0].model if armed else None

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        for replica in list(self._by_module.values()):
            owned = (id(p) for group in optimizer.param_groups for p in group["params"])
            if not replica.ids.isdisjoint(owned):
                replica.stepped(self._recorder.site())
