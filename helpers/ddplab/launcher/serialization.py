"""Sending a function and its arguments to the ranks, and their results back.

cloudpickle does the work. This adds what it leaves out: where code came from, the identity of
notebook classes, and tensors' gradients.
"""

import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from ddplab.display import shell
from ddplab.launcher.unpicklable import name_unpicklable
from ddplab.trace.sites import Source

_received: dict[int, Any] = {}  # in a rank: the definitions that came by value


class SerializationError(TypeError):
    """The function, or something it uses, can't be pickled. `culprit` names it."""

    def __init__(self, culprit: str, reason: str) -> None:
        super().__init__(culprit, reason)
        self.culprit, self.reason = culprit, reason

    def __str__(self) -> str:
        return self.describe("function")

    def describe(self, code: str) -> str:
        """The message, where `code` is the word for what was launched."""
        return (
            f"{self.culprit} can't be sent to the ranks ({self.reason}). Each rank is a separate "
            f"process that gets a copy of what the {code} uses. Create this one inside the {code}."
        )


@dataclass(frozen=True)
class PackedCall:
    """A pickled function and its arguments, with the source of code that is in no file.

    `definitions` are the classes and functions that were pickled by value, and not by name.
    """

    code: bytes
    sources: dict[str, Source]
    definitions: list[Any]


def pack_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> PackedCall:
    """Pickle `fn(*args)` for the ranks, or raise a `SerializationError` that names the culprit."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((fn, args))
    except Exception as error:
        culprit = name_unpicklable(fn, args, lambda value: _Pickler(io.BytesIO()).dump(value))
        raise SerializationError(culprit, str(error)) from None
    definitions = list(pickler.definitions)
    pickler.dump(definitions)  # the pickler remembers them, so this adds only references
    sources = {name: source for name in pickler.filenames if (source := _source(name))}
    return PackedCall(file.getvalue(), pickler.sources | sources, definitions)


def unpack_call(code: bytes) -> tuple[Callable[..., Any], tuple[Any, ...], list[Any]]:
    """In a rank: the function, its arguments and the definitions that came with them."""
    unpickler = pickle.Unpickler(io.BytesIO(code))
    fn, args = unpickler.load()
    definitions = unpickler.load()
    # torch.save and the object collectives use plain pickle, which looks classes up by name.
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    _received.update((id(definition), definition) for definition in definitions)
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]
    return fn, args, definitions


def _unpack_partial(code: bytes) -> Callable[[], Any]:
    fn, args, _ = unpack_call(code)
    return functools.partial(fn, *args)


def _by_value(pickler: Any, obj: Any) -> Any:
    """Makes multiprocessing pass on by value what came that way, for a spawned loader worker."""
    return (pickle.loads, (cloudpickle.dumps(obj),)) if id(obj) in _received else NotImplemented


def pack_result(value: Any, definitions: list[Any]) -> bytes:
    """In a rank: pickle what the function returned, with `definitions` as references."""
    file = io.BytesIO()
    try:
        _ResultPickler(file, definitions).dump(value)
    except Exception as error:
        raise TypeError(
            f"the {type(value).__name__} that the function returned can't be sent back "
            f"({error}). Return numbers, tensors, models or containers of them."
        ) from None
    return file.getvalue()


def unpack_result(value: bytes, definitions: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return definitions[index]

    return Unpickler(io.BytesIO(value)).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.filenames: set[str] = set()
        self.sources: dict[str, Source] = {}  # of code that was packed elsewhere
        self._ranks_can_import = functools.cache(_ranks_can_import)  # it searches `sys.path`

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name
            self.filenames.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, PackedCall):  # it arrives as a function without arguments
            self.sources |= obj.sources
            return _unpack_partial, (obj.code,)
        if isinstance(obj, type | types.FunctionType):
            return self._reduce_definition(obj)
        if isinstance(obj, types.ModuleType):
            self._send_by_value_if_need_be(obj.__name__)
            # cloudpickle knows no module that has a class of its own, as `torch.backends` has.
            if type(obj) is not types.ModuleType and sys.modules.get(obj.__name__) is obj:
                return importlib.import_module, (obj.__name__,)
        torch = sys.modules.get("torch")
        if torch and type(obj) in (torch.Tensor, torch.nn.Parameter):
            return _reduce_tensor(obj)
        if type(obj).__name__ == "ZMQExitAutocall":  # a notebook's `exit` holds its whole kernel
            return functools.partial, (sys.exit,)
        return NotImplemented

    def _send_by_value_if_need_be(self, name: str) -> None:
        module = sys.modules.get(name)
        if module and not self._ranks_can_import(module):
            cloudpickle.register_pickle_by_value(module)

    def _reduce_definition(self, obj: Any) -> Any:
        self._send_by_value_if_need_be(obj.__module__)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented:
            self.definitions.append(obj)
        return reduced


class _ResultPickler(_Pickler):
    def __init__(self, file: io.BytesIO, definitions: list[Any]) -> None:
        super().__init__(file)
        self._indices = {id(definition): index for index, definition in enumerate(definitions)}

    def persistent_id(self, obj: Any) -> int | None:
        # Sent by value, a class would overwrite the caller's own with the rank's copy of it.
        return self._indices.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, sys.modules["torch"].nn.parallel.DistributedDataParallel):
            print("note: a DDP wrapper can't leave its process group; its .module was returned")
            return _same, (obj.module,)
        return super().reducer_override(obj)


def _same(value: Any) -> Any:
    return value


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    data = tensor.detach().cpu()
    if data.layout is torch.strided and data.untyped_storage().nbytes() > data.nbytes:
        data = data.clone()  # a view would be pickled with its whole storage
    rebuild, arguments = data.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    grad = tensor.grad if tensor.is_leaf else None
    parts = (rebuild, arguments, is_parameter, tensor.requires_grad, grad)
    return _rebuild_tensor, parts, vars(tensor) or None


def _rebuild_tensor(
    rebuild: Any, arguments: Any, is_parameter: bool, requires_grad: bool, grad: Any
) -> Any:
    tensor = rebuild(*arguments)
    if is_parameter:
        tensor = sys.modules["torch"].nn.Parameter(tensor, requires_grad)
    tensor.requires_grad_(requires_grad).grad = grad
    return tensor


def _ranks_can_import(module: types.ModuleType) -> bool:
    """False for a module that was loaded from a file that is not on `sys.path`."""
    package = module.__name__.partition(".")[0]
    if package in ("__main__", "torch") or package in sys.stdlib_module_names:
        return True
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not hasattr(module, "__file__") or any(f.find_spec(package, None) for f in finders)


def _source(filename: str) -> Source | None:
    """The label and lines of code that a rank couldn't read from a file."""
    if cell := shell() and shell().compile.format_code_name(filename):
        label = "Cell " + cell[1].removeprefix("In[").removesuffix("]")
    elif not os.path.isfile(filename):
        label = filename
    else:
        return None
    return Source(label, tuple(linecache.getlines(filename)), is_cell=bool(cell))
