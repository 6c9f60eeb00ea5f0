"""Reports checksums of the models that a rank wraps in DDP, to be compared across ranks."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddplab.instrument import checksums, torch_private
from ddplab.instrument.hooks import Listeners, Watcher, drop
from ddplab.instrument.recorder import Recorder
from ddplab.instrument.schedule import next_examined
from ddplab.trace.events import Call, SourceLine
from ddplab.trace.observations import Averaged, Checksums, Inputs, ModelId, Unfrozen, Wrapped

_INPUTS_WATCHED = 8


class Replica:
    """This rank's copy of one model. It holds the parameters, but neither module nor wrapper."""

    def __init__(self, model: ModelId, wrapper: DistributedDataParallel, recorder: Recorder):
        named = {
            name: parameter
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        member = recorder.membership(wrapper.process_group)
        assert member
        self.model = model
        self.parameters = list(named.values())
        self.ids = set(map(id, self.parameters))
        self.inputs_seen = 0
        self.is_averaged = False
        self._frozen = {name: p for name, p in named.items() if not p.requires_grad}
        self._member = member
        self._send, self._find_site = recorder.send.soon, recorder.site
        self._site: SourceLine | None = None
        self.steps = self._syncs = self._next_step = self._next_sync = 0
        self._synced, self._always_synced = False, True
        self._moment = (0, 0)
        self._version_after_step = -1
        self._values_after_step: tuple[int, ...] | None = None
        self._send(Wrapped(model, tuple(named)))

    def _is_as_stepped(self) -> bool:
        return self._version_after_step == sum(map(torch_private.version, self.parameters))

    def synced(self) -> None:
        """Report the parameters after a gradient sync, when they should be equal on every rank."""
        if self._syncs >= self._next_sync and not torch_private.is_traced():
            self._next_sync = next_examined(self._syncs + 1)
            values = self._values_after_step if self._is_as_stepped() else None
            values = values or checksums.of_state(self.parameters)
            moment, steps = (self._member.position, 0), self.steps or self._syncs
            self._send(Checksums(self.model, moment, values, steps))
            self._report_unfrozen()
        self._syncs += 1
        self._synced = True

    def stepped(self) -> None:
        # Steps are named by the group's position, because under Join ranks take unequal numbers.
        position = self._member.position
        self._moment = (position, self._moment[1] + 1 if self._moment[0] == position else 1)
        self.steps += 1
        self._always_synced, self._synced = self._always_synced and self._synced, False
        self._version_after_step = sum(map(torch_private.version, self.parameters))
        self._values_after_step = None
        if self.steps >= self._next_step:
            self._next_step = next_examined(self.steps + 1)
            self._site = self._find_site()
            self.catch_up()

    def catch_up(self) -> None:
        """Report the parameters as the last step left them, unless they have changed since."""
        if self._values_after_step or not self._is_as_stepped() or torch_private.is_traced():
            return
        values = self._values_after_step = checksums.of_state(self.parameters)
        synced, self._always_synced = self._always_synced, True
        self._send(
            Checksums(self.model, self._moment, values, self.steps, True, synced, self._site)
        )
        self._report_unfrozen()

    def _report_unfrozen(self) -> None:
        if names := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            self._send(Unfrozen(self.model, tuple(names)))
            self._frozen = {name: p for name, p in self._frozen.items() if name not in names}

    def note_averaging(self) -> None:
        if not self.is_averaged:
            self.is_averaged = True
            self._send(Averaged(self.model))

    def close(self) -> None:
        self.catch_up()
        self._send(Checksums(self.model, None, checksums.of_state(self.parameters), self.steps))


class ReplicaWatcher(Watcher):
    """All of a rank's replicas, to which it passes on each sync and step."""

    part = "the replicas"

    def __init__(self, recorder: Recorder, listeners: Listeners) -> None:
        super().__init__(recorder.send)
        self._recorder = recorder
        self._listeners = listeners
        # By the wrapped module's id: training may go on through it when the wrapper is gone.
        self._by_module: dict[int, Replica] = {}
        self._by_optimizer: dict[int, list[Replica]] = {}
        self._on_forward = self.guarded(self._note_inputs)
        listeners.wrapped.append(self.guarded(self._add))
        listeners.synced.append(self.guarded(self._synced))
        listeners.after_step.append(self.guarded(self._stepped))
        listeners.call.append(self.guarded(self._on_call))
        # The last steps may not have been examined, and loading would hide what they did.
        self.hook("torch.nn:Module.load_state_dict", self._catch_up)

    def _add(self, model: ModelId, wrapper: DistributedDataParallel) -> None:
        key = id(wrapper.module)
        self._by_module[key] = Replica(model, wrapper, self._recorder)
        self._by_optimizer.clear()
        weakref.finalize(wrapper.module, self.guarded(self._close), key).atexit = False
        if self._on_forward not in self._listeners.ddp_forward:
            self._listeners.ddp_forward.append(self._on_forward)

    def _close(self, key: int) -> None:
        self._by_optimizer.clear()
        if replica := self._by_module.pop(key, None):
            replica.close()

    def close(self) -> None:
        for key in list(self._by_module):
            self._close(key)

    def _catch_up(self, *args: Any, **kwargs: Any) -> None:
        for replica in list(self._by_module.values()):
            replica.catch_up()

    def _note_inputs(self, model: ModelId, wrapper: Any, args: tuple[Any, ...]) -> None:
        replica = self._by_module.get(id(wrapper.module))
        if not replica or replica.inputs_seen >= _INPUTS_WATCHED or not wrapper.training:
            return
        replica.inputs_seen += 1
        if any("post_localSGD" in hook.__module__ for hook in torch_private.comm_hooks(wrapper)):
            replica.note_averaging()
        parts = [] if torch_private.is_traced() else checksums.columns(args)
        varied = parts and len(set(map(checksums.of_value, parts[0][:4]))) > 1
        value = hash(tuple(checksums.of_value(part) or 0 for part in parts)) if varied else None
        self.send.soon(Inputs(model, value, self._recorder.site()))
        if all(each.inputs_seen >= _INPUTS_WATCHED for each in list(self._by_module.values())):
            drop(self._listeners.ddp_forward, self._on_forward)

    def _on_call(self, call: Call, arguments: dict[str, Any], work: Any) -> None:
        """Notice an all-reduce of the parameters themselves."""
        if call.op != "all_reduce" or not checksums.is_ordinary(arguments["tensors"][0]):
            return
        address = arguments["tensors"][0].data_ptr()
        for replica in list(self._by_module.values()):
            last = replica.parameters[-1]
            if replica.steps and checksums.is_ordinary(last) and last.data_ptr() == address:
                replica.note_averaging()

    def _synced(self, model: ModelId) -> None:
        for replica in list(self._by_module.values()):
            if replica.model is model:
                replica.synced()

    def _stepped(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        replicas = self._by_optimizer.get(id(optimizer))
        if replicas is None or step % 64 == 1:  # it may be a new one, or have new parameters
            owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
            replicas = [each for each in list(self._by_module.values()) if each.ids & owned]
            self._by_optimizer[id(optimizer)] = replicas
        for replica in replicas:
            replica.stepped()
