"""Messages as JSON, for files that outlive a release and may come from anywhere.

An array is a tuple. An object has one key, which names a container below or one of the records
that `ddplab.trace` defines. Reading constructs nothing else.
"""

import base64
import dataclasses
import enum
import importlib
import numbers
import pkgutil
import zlib
from functools import cache, lru_cache
from typing import Any

import ddplab.trace

_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {"list": list, "set": set, "frozenset": frozenset}
_MOST_BYTES = 1 << 24
_LONGEST_RANGE = 1 << 20


class UnknownRecord(ValueError):
    """A kind of record that this release doesn't define."""


@cache
def record_types() -> dict[str, Any]:
    """Every frozen dataclass, named tuple and enum that a module of `ddplab.trace` defines."""
    found = {}
    for listed in pkgutil.iter_modules(ddplab.trace.__path__, "ddplab.trace."):
        for name, kind in vars(importlib.import_module(listed.name)).items():
            if isinstance(kind, type) and kind.__module__ == listed.name and _is_record(kind):
                found[name] = kind
    return found


def _is_record(kind: Any) -> bool:
    frozen = hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen
    return frozen or hasattr(kind, "_fields") or issubclass(kind, enum.Enum)


@cache
def _fields(kind: Any) -> tuple[str, ...]:
    return getattr(kind, "_fields", None) or tuple(f.name for f in dataclasses.fields(kind))


def to_json(value: Any) -> Any:
    """`value` in the types that `json` writes."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if record_types().get(kind.__name__) is kind:
        if isinstance(value, enum.Enum):
            return {kind.__name__: value.name}
        return {kind.__name__: {name: to_json(getattr(value, name)) for name in _fields(kind)}}
    if isinstance(value, tuple):
        kinds = set(map(type, value))
        if kinds == {int} and len(value) > 8 and value == tuple(range(len(value))):
            return {"range": len(value)}  # the ranks of a large job's default group
        return value if kinds <= _SCALARS else [to_json(part) for part in value]
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(zlib.compress(value, 1)).decode()}
    if isinstance(value, dict):
        return {"dict": [[to_json(key), to_json(part)] for key, part in value.items()]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [to_json(part) for part in value]}
    if isinstance(value, numbers.Real):  # NumPy's, for example
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(f"A record can't hold a {kind.__name__}.")


def from_json(value: Any) -> Any:
    """The reverse of `to_json`. Fields that this release doesn't know are left out."""
    if type(value) is list:
        flat = _SCALARS.issuperset(map(type, value))
        return tuple(value if flat else map(from_json, value))
    if type(value) is not dict:
        return value
    ((name, content),) = value.items()
    if name == "range":
        if content > _LONGEST_RANGE:
            raise ValueError("The range is too long.")
        return _range(content)
    if name == "bytes":
        return zlib.decompressobj().decompress(base64.b64decode(content), _MOST_BYTES)
    if name == "dict":
        return dict(from_json(content))
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](from_json(content))
    if (kind := record_types().get(name)) is None:
        raise UnknownRecord(name)
    if issubclass(kind, enum.Enum):
        return kind[content]
    return kind(**{name: from_json(content[name]) for name in _fields(kind) if name in content})


@lru_cache(16)
def _range(length: int) -> tuple[int, ...]:
    return tuple(range(length))
