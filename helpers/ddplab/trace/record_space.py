"""Where in a rank's file each line goes, so that the file never grows past a fixed size."""

import os
from dataclasses import dataclass


@dataclass
class Ring:
    """A part of the file in which new lines overwrite the oldest. It is laid out at first use."""

    size: int
    start: int | None = None
    used: int = 0


class RecordSpace:
    """Writes lines to an open file, each with one system call and no buffer."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._end = 0

    def reserve(self, size: int) -> int:
        """The offset of this many new bytes."""
        offset = self._end
        self._end = offset + size
        return offset

    def put(self, data: bytes, offset: int) -> None:
        while (written := os.pwrite(self._fd, data, offset)) < len(data):
            data, offset = data[written:], offset + written

    def append(self, data: bytes) -> None:
        self.put(data, self.reserve(len(data)))

    def rotate(self, ring: Ring, data: bytes) -> None:
        """Put `data` in the ring, or nowhere if it is larger than that."""
        if len(data) > ring.size:
            return
        if ring.start is None:
            ring.start = self.reserve(ring.size)
        used = ring.used if ring.used + len(data) <= ring.size else 0
        ring.used = used + len(data)
        self.put(data, ring.start + used)
