"""Events over a pipe, in pickled batches that are each preceded by their length."""

import itertools
import os
import pickle
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVarTuple

from ddplab.trace.events import Event
from ddplab.trace.observations import Observation

Message = Event | Observation
_Values = TypeVarTuple("_Values")

_LENGTH = struct.Struct("!Q")
_HELD_SECONDS = 0.05


class _Shorthand(NamedTuple):
    """A message that says: from here on, `(number, values)` stands for `make(*values)`."""

    number: int
    make: Callable[..., Message]


_Item = Message | _Shorthand | tuple[int, tuple[Any, ...]]


class Sender:
    """The rank's end of the pipe. A call writes at once, so nothing is lost if the rank aborts."""

    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd
        self._lock = threading.Lock()
        self._held: deque[_Item] = deque()
        self._numbers = itertools.count()
        self._due = 0.0
        os.set_inheritable(fd, False)
        if hasattr(os, "register_at_fork"):
            # The end of this pipe announces the rank's death, so no loader worker may hold it.
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def __call__(self, message: _Item) -> None:
        self._write(message, wait=True)

    def soon(self, message: _Item) -> None:
        """Send a message with the next write, which is cheaper. For what no diagnosis waits on.

        This never blocks, so a finalizer may call it in the middle of a write.
        """
        if time.monotonic() > self._due:
            self._write(message, wait=False)
        elif self._fd is not None:
            self._held.append(message)

    def shorthand(
        self, make: Callable[[*_Values], Message], soon: bool = False
    ) -> Callable[[*_Values], None]:
        """A function that sends `make(*values)`, but leaves the making to the other end.

        For what comes in every step: plain values are many times cheaper to pickle than objects.
        """
        number, send = next(self._numbers), self.soon if soon else self.__call__
        self._held.append(_Shorthand(number, make))

        def send_values(*values: *_Values) -> None:
            send((number, values))

        return send_values

    def _write(self, message: _Item, wait: bool) -> None:
        if self._fd is None:
            return
        self._held.append(message)
        if not self._lock.acquire(wait):
            return
        try:
            self._due = time.monotonic() + _HELD_SECONDS
            messages = [self._held.popleft() for _ in range(len(self._held))]
            body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            unsent = memoryview(_LENGTH.pack(len(body)) + body)
            while unsent:
                unsent = unsent[os.write(self._fd, unsent) :]
        finally:
            self._lock.release()


class Decoder:
    """The launcher's end of the pipe, which turns chunks of bytes back into events."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._makers: dict[int, Callable[..., Message]] = {}

    def feed(self, chunk: bytes) -> list[Message]:
        self._buffer += chunk
        found: list[Message] = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            for item in pickle.loads(self._buffer[_LENGTH.size : end]):
                if type(item) is tuple:
                    found.append(self._makers[item[0]](*item[1]))
                elif type(item) is _Shorthand:
                    self._makers[item.number] = item.make
                else:
                    found.append(item)
            del self._buffer[:end]
        return found
