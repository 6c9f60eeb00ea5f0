"""A script's view of its node's simulated GPUs, and what it reports about their use."""

import os
from collections.abc import Callable
from typing import Any, Literal

from ddplab.instrument import stack
from ddplab.instrument.simulated_gpus.devices import Devices
from ddplab.trace.placement import UsedGpu, WrongDevice
from ddplab.trace.sites import Sites

_MISTAKES_REPORTED = 50


class Node(Devices):
    """The GPUs of one process of a script.

    If the script sets CUDA_VISIBLE_DEVICES before it starts CUDA, they are renumbered as CUDA
    would. The value that it was started with is about real GPUs, and is ignored.
    """

    def __init__(self, count: int, send: Callable[[Any], None], sites: Sites) -> None:
        super().__init__(count)
        self.send = send
        self.has_chosen = False  # whether the current device was ever set
        self.has_mesh = False
        self._number = int(os.environ.get("GROUP_RANK", 0))
        # Kept in the environment, so that the script's own children know it too.
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
        self._inherited = os.environ.setdefault("DDPLAB_REAL_CUDA_VISIBLE_DEVICES", inherited)
        self._started_with: list[int] | None = None
        self._started_in = 0  # a process id
        self._callers = stack.CallerLookup(sites)
        self._uses: set[tuple[Any, ...]] = set()
        self._mistakes: set[WrongDevice] = set()

    @property
    def has_started(self) -> bool:
        return self._started_with is not None

    @property
    def has_tensors(self) -> bool:
        return any(how != "nccl" for _, how, _ in self._uses)

    def start(self) -> None:
        if self._started_with is None:
            self._started_with, self._started_in = self._numbering(), os.getpid()
        elif self._started_in != os.getpid():
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess (simulated). In a loader's "
                "workers, leave tensors on the CPU. Start other processes with 'spawn'."
            )

    def _numbering(self) -> list[int]:
        """The node's number for each GPU that this process sees."""
        if self._started_with is not None:
            return self._started_with
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        if chosen is None or chosen == self._inherited:
            return list(range(self.count))
        numbers: list[int] = []
        for name in chosen.split(","):
            if not name.strip().isdecimal() or int(name) >= self.count:
                break  # CUDA, too, stops at the first that it doesn't know
            numbers.append(int(name))
        return numbers

    def visible(self) -> int:
        return len(self._numbering())

    def has(self) -> str:
        if self.visible() == self.count:
            return super().has()
        return f"{super().has()}, of which CUDA_VISIBLE_DEVICES shows {self.visible()}"

    def device_count(self) -> int:
        return self.visible()

    def choose(self, gpu: int) -> None:
        self.start()
        self.current, self.has_chosen = gpu, True

    def used(
        self, gpu: int, how: Literal["tensor", "load", "model", "nccl"], group: str | None = None
    ) -> None:
        self.start()
        if (gpu, how, group) not in self._uses:
            self._uses.add((gpu, how, group))
            by_default = gpu == self.current and not self.has_chosen
            number, site = self._numbering()[gpu], self._callers.site()
            self.send(UsedGpu(self._number, self.count, number, how, site, by_default, group))

    def rejected(
        self,
        rule: Literal["one-device", "nccl-needs-gpu", "needs-cpu"],
        operation: str,
        gpus: list[int | None],
    ) -> None:
        """Report a call that would have raised on real GPUs. Here it goes on."""
        if len(self._mistakes) < _MISTAKES_REPORTED:
            mistake = WrongDevice(rule, operation, tuple(dict.fromkeys(gpus)), self._callers.site())
            if mistake not in self._mistakes:
                self._mistakes.add(mistake)
                self.send(mistake)
