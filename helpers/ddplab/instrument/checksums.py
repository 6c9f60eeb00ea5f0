"""Cheap checksums of parameters and samples. They read memory, and change nothing."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from ddplab.instrument import torch_private

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED_TOGETHER = 1 << 21
_MOST_BYTES = 4096  # of one sample's tensor; a larger one is sampled


def is_ordinary(value: Any) -> bool:
    """Whether `value` is a dense tensor or parameter with data that can be read directly."""
    if type(value) not in _ORDINARY or value.layout is not torch.strided:
        return False
    return not (value.is_meta or value.is_nested or value.is_quantized)


def is_readable(tensor: Any) -> bool:
    """Like `is_ordinary`, for state whose memory may have been freed, as FSDP frees it."""
    return is_ordinary(tensor) and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def of_state(tensors: Sequence[torch.Tensor | None]) -> tuple[int, ...]:
    """For each parameter or buffer, the sum of its bit patterns, or 0 if it can't be read.

    That sum is exact, and so the same in whatever order it is added up. It takes a few MB at most,
    and waits for each GPU once.
    """
    sums = [0] * len(tensors)
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for place, tensor in enumerate(tensors):
        if tensor is None or not is_readable(tensor):
            continue
        bits = _bits(tensor)
        if torch_private.is_in_host_memory(bits):
            sums[place] = int(numpy.add.reduce(numpy.from_dlpack(bits), None, _wide(bits)))
        else:
            by_device.setdefault(bits.device, {})[place] = sum_on_device(bits)
    for found in by_device.values():
        for place, value in zip(found, torch.stack([*found.values()]).tolist(), strict=True):
            sums[place] = value
    return tuple(sums)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.detach()
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    return data.view(_INTEGER_OF_SIZE[data.element_size()])


def _wide(bits: torch.Tensor) -> type[numpy.integer]:
    return numpy.int64 if bits.element_size() == 8 else numpy.int32


def sum_on_device(bits: torch.Tensor) -> torch.Tensor:
    """The same sum as a tensor. Narrow integers are widened in parts, to bound the memory."""
    flat = bits.permute(sorted(range(bits.ndim), key=bits.stride, reverse=True)).reshape(-1)
    if flat.element_size() >= 4:
        return flat.sum(dtype=flat.dtype).long()
    total, widened = flat.new_zeros((), dtype=torch.int32), None
    for part in flat.split(_SUMMED_TOGETHER):
        widened = part.int() if widened is None else widened[: len(part)].copy_(part)
        total += widened.sum(dtype=torch.int32)
    return total.long()


def of_value(value: Any) -> int | None:
    """The checksum of a tensor, an array, a text or a number, and None for anything else."""
    if is_ordinary(value):
        bits = _bits(value)
        if not bits.numel():
            return 0
        # `Tensor.numpy` would keep the tensor from ever being resized.
        if torch_private.is_in_host_memory(bits):
            array = numpy.from_dlpack(bits)
            stride = 1 + array.nbytes // _MOST_BYTES
            return zlib.crc32((array if stride == 1 else array.flat[::stride]).tobytes())
        return of_value(bits.reshape(-1)[:: 1 + bits.nbytes // _MOST_BYTES].cpu())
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
