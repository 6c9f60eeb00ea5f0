"""Checksums of what a dataset holds at each index, found without running any of its code."""

import math
import zlib
from array import array
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch.utils import data

from ddplab.instrument import checksums

_VALUES_OF_A_ROW = 256
_DEEPEST = 3
_ARRAYS = (numpy.ndarray, numpy.memmap)


def rows_to_compare(size: int) -> int:
    """Enough rows that two shuffles of a dataset have about 36 of them in common."""
    return min(size, max(256, min(6 * math.isqrt(size), 8192)))


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes. No property and no `__getattr__` runs."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def stored(dataset: Any, size: int) -> tuple[bytes, bool]:
    """A checksum for each of the first indices, and whether only a `Subset`'s indices were seen.

    The entries are those of each list, array and tensor that is as long as the dataset.
    """
    rows, is_subset = list(range(rows_to_compare(size))), False
    while isinstance(dataset, data.Subset):
        own = attributes(dataset)
        indices = own.get("indices")
        if _length(indices) != size or "dataset" not in own:
            return b"", False
        rows = _pick(indices, rows)
        dataset, is_subset = own["dataset"], True
        size = length_of(dataset)
        if not all(isinstance(row, int | numpy.integer) and -size <= row < size for row in rows):
            return b"", False
    if found := of_rows(_columns(dataset, size, _DEEPEST), rows):
        return array("I", found).tobytes(), False
    positions = [zlib.crc32(f"{row} of {size}".encode()) for row in rows if is_subset]
    return array("I", positions).tobytes(), is_subset


def length_of(dataset: Any) -> int:
    """A dataset's length, or 0 if it has none."""
    try:
        return len(dataset)
    except Exception:  # the program may never ask for it
        return 0


def of_rows(columns: Sequence[Any], rows: list[int]) -> list[int]:
    """A checksum for each of these rows, over all the columns that can be read."""
    readable = [found for column in columns if (found := _row_bytes(column, rows))]
    return [zlib.crc32(b"".join(parts)) for parts in zip(*readable, strict=True)]


def _length(value: Any) -> int | None:
    if type(value) in (list, tuple, range):
        return len(value)
    is_array = type(value) in _ARRAYS or checksums.is_ordinary(value)
    return len(value) if is_array and value.ndim else None


def _pick(column: Any, rows: list[int]) -> list[Any]:
    if type(column) in (list, tuple, range):
        return [column[row] for row in rows]
    return column[rows].tolist()


def _columns(value: Any, size: int, depth: int) -> list[Any]:
    if _length(value) == size:
        return [value]
    if type(value) in (list, tuple):
        parts = list(value) if len(value) <= 16 else []
    elif type(value) is dict:
        parts = list(value.values()) if len(value) <= 16 else []
    else:
        is_data = depth == _DEEPEST or isinstance(value, data.Dataset)
        parts = list(attributes(value).values()) if is_data else []
    return [found for part in parts if depth for found in _columns(part, size, depth - 1)]


def _row_bytes(column: Any, rows: list[int]) -> list[bytes]:
    """Some bytes of each row, or nothing if the column holds objects that can't be read."""
    if isinstance(column, torch.Tensor):
        if column.is_complex() or (column.element_size() == 1 and column.is_floating_point()):
            return []
        picked = _thinned(column.detach())[rows].cpu()
        picked = picked.float() if picked.dtype is torch.bfloat16 else picked
        return [row.tobytes() for row in picked.numpy(force=True)]
    if isinstance(column, numpy.ndarray) and not column.dtype.hasobject:
        return [row.tobytes() for row in _thinned(column)[rows]]
    found = [_describe(column[row], _DEEPEST) for row in rows]
    return [repr(entry).encode() for entry in found] if None not in found else []


def _thinned(column: Any) -> Any:
    """A view with a bounded number of values in each row."""
    steps = [1] * (column.ndim - 1)
    sizes = list(column.shape[1:])
    while math.prod(sizes) > _VALUES_OF_A_ROW:
        longest = sizes.index(max(sizes))
        steps[longest] *= 2
        sizes[longest] = (sizes[longest] + 1) // 2
    return column[(slice(None), *(slice(None, None, step) for step in steps))]


def _describe(entry: Any, depth: int) -> Any:
    if isinstance(entry, PurePath):
        return str(entry)
    if type(entry) is dict:
        entry = list(entry.values())
    if type(entry) in (list, tuple):
        parts = [_describe(part, depth - 1) for part in entry[:16]] if depth else []
        return [part for part in parts if part is not None] or None
    return checksums.of_value(entry)
