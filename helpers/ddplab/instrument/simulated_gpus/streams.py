"""Streams and events. The CPU does each piece of work at once, so there is nothing to wait for."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

from ddplab.instrument.simulated_gpus import callers
from ddplab.instrument.simulated_gpus.devices import Device, is_device
from ddplab.instrument.simulated_gpus.node import Node


class Event:
    """Stands in for `torch.cuda.Event`. Its times are the CPU's."""

    def __init__(self, enable_timing: bool = False, *flags: bool, **named_flags: Any) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with enable_timing=True (simulated).")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before they are compared (simulated).")
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def __repr__(self) -> str:
        return "<torch.cuda.Event (simulated)>"


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    node: ClassVar[Node]
    defaults: ClassVar[dict[int, "Stream"]] = {}
    chosen: ClassVar[dict[int, "Stream"]] = {}

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device_index = self.node.cuda_argument(device)
        self.device = Device("cuda", self.device_index)
        self.priority = priority
        self._entered: list[AbstractContextManager[None]] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass

    def __enter__(self) -> "Stream":
        self._entered.append(_on_stream(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} (simulated)>"


def install(node: Node) -> None:
    Stream.node = node
    callers.replace("torch.cuda:Stream", Stream)
    callers.replace("torch.cuda:Event", Event)
    callers.construct("torch:Stream", Stream, lambda value: isinstance(value, Stream))
    callers.construct("torch:Event", _accelerator_event, lambda value: isinstance(value, Event))
    callers.answer("torch.cuda:default_stream", _default_stream)
    callers.answer(
        "torch.cuda:stream", lambda stream: _on_stream(stream) if stream else nullcontext()
    )
    for module in ("torch.cuda", "torch.accelerator"):
        callers.answer(f"{module}:current_stream", _current_stream)
        callers.answer(f"{module}:set_stream", _set_stream)
        callers.answer(f"{module}:synchronize", _synchronize)


def _accelerator_event(device: Any = None, **flags: bool) -> Event:
    if is_device(device):
        Stream.node.gpu(device)
    return Event(**flags)


def _default_stream(device: Any = None) -> Stream:
    gpu = Stream.node.cuda_argument(device)
    return Stream.defaults.setdefault(gpu, Stream(gpu))


def _current_stream(device: Any = None) -> Stream:
    return Stream.chosen.get(Stream.node.cuda_argument(device)) or _default_stream(device)


def _set_stream(stream: Stream) -> None:
    Stream.chosen[stream.device_index] = stream
    Stream.node.current = stream.device_index


def _synchronize(device: Any = None) -> None:
    Stream.node.cuda_argument(device)


@contextmanager
def _on_stream(stream: Stream) -> Iterator[None]:
    here, there = _current_stream(), _current_stream(stream.device)
    _set_stream(stream)
    try:
        yield
    finally:
        _set_stream(there)
        _set_stream(here)
