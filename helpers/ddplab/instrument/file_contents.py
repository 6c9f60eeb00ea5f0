"""Checksums of what a rank writes. The disk can't say, since another rank may be writing there."""

import io
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ddplab.instrument import checksums
from ddplab.instrument.dataset_contents import attributes

_MOST_BYTES = 1 << 26
_MOST_VALUES = 20_000
_MOST_TENSORS = 2000


def of_object(saved: Any) -> int:
    """The checksum of what `torch.save` is given, whichever devices its tensors are on."""
    checksum, tensors, seen = 0, 0, set()
    ahead = [saved]
    for _ in range(_MOST_VALUES):
        if not ahead or tensors > _MOST_TENSORS:
            break
        value = ahead.pop()
        found = checksums.of_value(value)
        if isinstance(value, torch.Tensor):
            tensors += 1
            ahead += [attributes(value).get("_local_tensor")]  # a DTensor's shard
        elif found is None and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                ahead += [*dict.keys(value), *dict.values(value)]
            elif type(value) in (list, tuple):
                ahead += value[:_MOST_VALUES]
            elif isinstance(value, torch.nn.Module):
                own = attributes(value)
                ahead += [own.get(name) for name in ("_parameters", "_buffers", "_modules")]
        checksum = zlib.crc32(repr(found).encode(), checksum)
    return checksum


class WrittenBytes:
    """Follows what reaches the raw file under a buffered one, and calls `closed` at its end.

    The program's own file object is left as it is, so it is still closed when it is dropped.
    """

    def __init__(
        self, raw: io.FileIO, guarded: Callable[[Any], Any], closed: Callable[[int], Any]
    ) -> None:
        self._checksum = self._size = 0
        self._replaced: int | None = None
        add = guarded(self.add)

        def write(data: Any) -> int | None:
            count = io.FileIO.write(raw, data)
            add(data, count)
            return count

        def close() -> None:
            vars(raw).pop("write", None), vars(raw).pop("close", None)
            io.FileIO.close(raw)
            closed(self.checksum())

        vars(raw).update(write=write, close=close)

    def add(self, data: Any, count: int | None = None) -> None:
        written = memoryview(data).cast("B")[:count]
        if self._size < _MOST_BYTES:
            self._checksum = zlib.crc32(written[: _MOST_BYTES - self._size], self._checksum)
        self._size += len(written)

    def replace(self, checksum: int) -> None:
        """Go by this checksum of a saved object, whose bytes may differ between equal copies."""
        self._replaced = hash((self._replaced or 0, checksum))

    def checksum(self) -> int:
        return hash((self._checksum, self._size)) if self._replaced is None else self._replaced
