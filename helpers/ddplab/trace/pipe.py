"""Messages over a launch's pipe, in pickled batches that are each preceded by their length."""

import os
import pickle
import struct

from ddplab.trace.codec import Expander, Item, Message, Sender, Shorthand

_LENGTH = struct.Struct("!Q")
_EARLY_MESSAGES = 1000


class PipeSender(Sender):
    """The rank's end of the pipe, whose closing announces the rank's death."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        os.set_inheritable(fd, False)

    def write(self, items: list[Item]) -> None:
        _write(self._fd, items)

    def close(self) -> None:
        if self._open:
            os.close(self._fd)
        super().close()


class LateSender(Sender):
    """The same for a process that may become a rank. Until it does, its first messages are kept."""

    def __init__(self) -> None:
        super().__init__()
        self._fd: int | None = None
        self._early: list[Item] = []

    def connect(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        _write(fd, self._early)
        self._fd = fd

    def write(self, items: list[Item]) -> None:
        if self._fd is not None:
            _write(self._fd, items)
        else:
            has_room = len(self._early) < _EARLY_MESSAGES
            self._early += (item for item in items if has_room or isinstance(item, Shorthand))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        super().close()

    def reopen(self) -> None:
        """Begin again, as in a forked child, with only the shorthands of what was said so far."""
        self._early = [item for item in self._early if isinstance(item, Shorthand)]
        self._open = True


def _write(fd: int, items: list[Item]) -> None:
    body = pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
    unsent = _LENGTH.pack(len(body)) + body
    while unsent:
        unsent = unsent[os.write(fd, unsent) :]


class Decoder:
    """The launcher's end of the pipe, which turns chunks of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._expander = Expander()

    def feed(self, chunk: bytes) -> list[Message]:
        self._buffer += chunk
        found: list[Message] = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            found += self._expander.expand(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return found
