"""The form in which ranks report to a check: JSON that can hold tensors, and never code.

A rank runs the student's code, so its bytes may be anything. Unlike unpickling, `decode` imports
nothing, and calls no function that the bytes name.
"""

import base64
import dataclasses
import enum
import inspect
import json
import reprlib
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ddpgrade.kit.files import MODULE_PREFIX
from ddpgrade.kit.verdict import Wrong

# The modules whose dataclasses, named tuples and enums cross as themselves.
_RECORD_MODULES = (
    *("ddpgrade.exercises.", "ddpgrade.kit.", MODULE_PREFIX),
    *("ddplab.trace.", "ddplab.analysis.", "ddplab.launcher.run", "ddplab.torchrun_function"),
    "ddplab.link",
)
_COLLECTIONS: dict[str, type] = {
    kind.__name__: kind for kind in (torch.Size, list, tuple, set, frozenset)
}
_DEVICE = type(torch.empty(0).device)  # simulated GPUs replace `torch.device` itself


class NotPlainData(ValueError):
    """The bytes are nothing that `encode` writes."""


@dataclass(frozen=True, repr=False)
class Opaque:
    """Stands for a value that isn't plain data, such as a model or an object of the student's."""

    type_name: str
    text: str

    def __repr__(self) -> str:
        return str(self.text)


def encode(value: Any) -> bytes:
    """`value` as bytes. A subclass of a plain type crosses as that type."""
    return json.dumps(_encode(value, frozenset())).encode()


def decode(data: bytes) -> Any:
    """The value again, with an `Opaque` for each part that wasn't plain data."""
    try:
        return _decode(json.loads(data))
    except Exception as error:
        raise NotPlainData(type(error).__name__) from None


def _encode(value: Any, inside: frozenset[int]) -> Any:
    """A JSON scalar, or a list that starts with a tag."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if id(value) in inside:
        return _opaque(value)
    inside |= {id(value)}

    def each(items: Any) -> list[Any]:
        return [_encode(item, inside) for item in items]

    if _is_record(kind):
        return ["record", kind.__module__, kind.__qualname__, *each(_fields(value))]
    if isinstance(value, Wrong):
        parts: Any = (value.mistake, value.evidence, value.kind, value.diagnosis, value.cluster)
        return ["Wrong", *each(parts)]
    if kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        raw = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        grad = value.grad if value.is_leaf else None
        parts = (raw, value.dtype, value.shape, value.requires_grad, grad)
        return [kind.__name__, *each(parts)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        parts = (value.tobytes(), value.dtype.str, value.shape, isinstance(value, np.generic))
        return ["numpy", *each(parts)]
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["Counter" if kind is Counter else "dict", *each(value.items())]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, *each(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if isinstance(value, _DEVICE):
        return ["device", str(value)]
    return _opaque(value)


def _is_dense(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout is torch.strided and not unusual


def _opaque(value: Any) -> list[Any]:
    return ["record", __name__, Opaque.__name__, type(value).__name__, reprlib.repr(value)]


def _is_record(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and str(kind.__module__).startswith(_RECORD_MODULES)
        and kind.__qualname__.isidentifier()
        and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or _is_enum(kind))
    )


def _is_enum(kind: type) -> bool:
    return issubclass(kind, enum.Enum)


def _fields(record: Any) -> list[Any]:
    if isinstance(record, enum.Enum):
        return [record.name]
    if isinstance(record, tuple):
        return list(record)
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        raise TypeError
    if not isinstance(value, list):
        return value
    tag, *rest = value
    parts = [_decode(part) for part in rest]
    return _COLLECTIONS[tag](parts) if tag in _COLLECTIONS else _MAKERS[tag](*parts)


def _record(module: str, name: str, *values: Any) -> Any:
    kind = vars(sys.modules[module])[name]
    if not _is_record(kind):
        raise TypeError
    if _is_enum(kind):
        return kind[values[0]]
    if issubclass(kind, tuple):
        return kind._make(values)
    record = object.__new__(kind)  # without running `__post_init__`
    for field, value in zip(dataclasses.fields(kind), values, strict=True):
        object.__setattr__(record, field.name, value)
    return record


def _wrong(mistake: str, evidence: Any, kind: Any, diagnosis: Any, cluster: str) -> Wrong:
    lines = map(str, evidence)
    return Wrong(str(mistake), *lines, kind=kind, diagnosis=diagnosis, cluster=str(cluster))


def _tensor(
    raw: bytes, dtype: torch.dtype, shape: torch.Size, requires_grad: bool, grad: Any
) -> torch.Tensor:
    flat = torch.from_numpy(np.frombuffer(raw, np.uint8).copy())
    tensor = flat.view(dtype) if raw else torch.empty(0, dtype=dtype)
    tensor = tensor.reshape(shape).clone().requires_grad_(requires_grad)
    tensor.grad = grad if isinstance(grad, torch.Tensor) else None
    return tensor


def _parameter(*parts: Any) -> torch.nn.Parameter:
    tensor = _tensor(*parts)
    parameter = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
    parameter.grad = tensor.grad
    return parameter


def _dtype(name: str) -> torch.dtype:
    found = inspect.getattr_static(torch, name.removeprefix("torch."))
    if not isinstance(found, torch.dtype):
        raise TypeError
    return found


def _numpy(raw: bytes, dtype: str, shape: tuple[int, ...], scalar: bool) -> Any:
    if np.dtype(dtype).kind not in "biufc":
        raise TypeError
    array = np.frombuffer(raw, dtype).reshape(shape).copy()
    return array[()] if scalar else array


_MAKERS: dict[str, Callable[..., Any]] = {
    "record": _record,
    "Wrong": _wrong,
    "Tensor": _tensor,
    "Parameter": _parameter,
    "numpy": _numpy,
    "dict": lambda *items: dict(items),
    "Counter": lambda *items: Counter(dict(items)),
    "bytes": base64.b64decode,
    "range": range,
    "complex": complex,
    "path": PurePath,  # which can't be opened
    "dtype": _dtype,
    "device": _DEVICE,
}
