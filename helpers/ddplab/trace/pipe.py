"""Messages over a launch's pipe, in pickled batches that are each preceded by their length."""

import os
import pickle
import struct

from ddplab.trace.codec import Expander, Item, Message, Sender

_LENGTH = struct.Struct("!Q")


class PipeSender(Sender):
    """The rank's end of the pipe, whose closing announces the rank's death."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        os.set_inheritable(fd, False)

    def write(self, items: list[Item]) -> None:
        body = pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
        unsent = _LENGTH.pack(len(body)) + body
        while unsent:
            unsent = unsent[os.write(self._fd, unsent) :]

    def close(self) -> None:
        if self._open:
            os.close(self._fd)
        super().close()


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
