"""Cheap checksums of parameters and samples. They read memory, and change nothing."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_NUMPY = (torch.float32, torch.int64)
_MOST_BYTES = 4096  # of one sample's tensor; a larger one is sampled


def is_ordinary(value: Any) -> bool:
    """Whether `value` is a dense tensor or parameter with data that can be read directly."""
    if type(value) not in _ORDINARY or value.layout is not torch.strided:
        return False
    return not (value.is_meta or value.is_nested or value.is_quantized)


class ParameterSum:
    """A parameter's checksum: call it for the sum of the present values' bit patterns.

    That sum is exact, and so the same in whatever order it is added up.
    """

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        # NumPy's sum is several times faster. The view keeps its memory from being handed out
        # again, so an equal address means that the parameter hasn't moved.
        self._view: numpy.ndarray | None = None
        self._address = 0

    def __call__(self) -> int:
        parameter = self._parameter
        if self._view is None or parameter.data_ptr() != self._address:
            self._view = None
            if not is_ordinary(parameter) or parameter.element_size() not in _INTEGER_OF_SIZE:
                return 0
            data = parameter.data
            if not (data.is_cpu and data.dtype is torch.float32):
                return int(data.view(_INTEGER_OF_SIZE[data.element_size()]).sum())
            self._view, self._address = data.numpy().view(numpy.uint32), data.data_ptr()
        return int(numpy.add.reduce(self._view, None, numpy.uint32))


def of_value(value: Any) -> int | None:
    """The checksum of a tensor, an array, a text or a number, and None for anything else."""
    if is_ordinary(value):
        if value.nbytes < _MOST_BYTES and value.dtype in _IN_NUMPY:  # the same bytes, sooner
            return zlib.crc32(value.numpy(force=True).tobytes())
        flat = value.detach().reshape(-1)
        flat = flat[:: 1 + flat.nbytes // _MOST_BYTES].resolve_conj().cpu()
        copy = flat.clone(memory_format=torch.contiguous_format)
        return zlib.crc32(copy.view(torch.uint8).numpy().tobytes()) if len(copy) else 0
    if isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode())
    return None


def columns(batch: Any) -> list[Any]:
    """The parts of a batch that hold an item for each sample, or nothing if they don't agree."""
    found = list(_columns(batch))
    return found if len({len(column) for column in found}) == 1 else []


def _columns(batch: Any) -> Iterator[Any]:
    if is_ordinary(batch) or isinstance(batch, numpy.ndarray):
        if batch.ndim:
            yield batch
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from _columns(part)
    elif isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str | bytes | int | float):
            yield batch
        else:
            for part in batch:
                yield from _columns(part)


def of_sample(parts: Sequence[Any], row: int) -> int:
    """The checksum of one sample of a batch, given the batch's `columns`."""
    return zlib.crc32(repr([of_value(column[row]) for column in parts]).encode())
