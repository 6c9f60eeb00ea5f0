"""Following a script into the processes that it starts with multiprocessing, by any method."""

import itertools
import multiprocessing.spawn
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from typing import Any

from ddplab.instrument.endings import ending_of
from ddplab.instrument.patching import find, patch
from ddplab.instrument.targets.launching import CREATE_STORE, SPAWN
from ddplab.launcher import interpreter, pdb_prompt
from ddplab.launcher.joining import Member
from ddplab.launcher.roster import Batch, Child, Left, Starting
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Died, Returned

# The workers of pools, managers and loaders.
_LIBRARY_WORKERS = ("multiprocessing.", "concurrent.futures.", "torch.utils.data.")
_USE_OWN_RANKS = (
    "this script starts ranks of its own, and ddplab has started it once for each rank, as "
    "torchrun would. Run it with `ddplab run --own-ranks`."
)
_starting = threading.local()


class _Setup:
    """Calls a function in the fresh interpreter that unpickles it, before it imports the script."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _around(owner: Any, name: str, function: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kw: function(original, *args, **kw)))


def _set_up_children(choose: Callable[[Any], _Setup | None]) -> None:
    """Call `choose(process)` before each start. A child that isn't forked gets what it returns."""

    def start(original: Any, process: Any) -> None:
        _starting.setup = choose(process)
        try:
            original(process)
        finally:
            _starting.setup = None

    def prepare(original: Any, name: str) -> dict[str, Any]:
        return original(name) | {"ddplab": getattr(_starting, "setup", None)}

    _around(BaseProcess, "start", start)
    _around(multiprocessing.spawn, "get_preparation_data", prepare)


def _by_spawn(process: Any) -> bool:
    return getattr(process, "_target", None) is find(f"{SPAWN}:_wrap")


def _is_library_worker(process: Any) -> bool:
    module = getattr(getattr(process, "_target", None), "__module__", None) or ""
    return module.startswith(_LIBRARY_WORKERS)


class Children:
    """Makes each child of this process a `Member`, and reports its start and a failed exit."""

    def __init__(self, folder: LaunchFolder, is_main: bool = False) -> None:
        self.member = Member(folder)
        self._main_pid = os.getpid() if is_main else None
        self._first_pid = os.getpid()
        self._numbers = itertools.count()
        self._latest: dict[Any, Child] = {}  # by what it runs, since a child was last waited for
        if is_main:
            self.member.become(Child(self._new_batch(), None, at_most=1))
        else:
            pdb_prompt.install(folder, "a child process")
        _set_up_children(self._announce)
        _around(BaseProcess, "_bootstrap", self._bootstrap)
        _around(BaseProcess, "join", self._join)

    def _new_batch(self) -> Batch:
        return os.getpid(), next(self._numbers)

    def _at_most(self) -> int | None:
        """The `nprocs` of the running `mp.spawn`, if no other process can be started meanwhile."""
        if os.getpid() == self._main_pid and not self._latest and threading.active_count() == 1:
            code = find(f"{SPAWN}:start_processes").__code__
            for frame, _ in traceback.walk_stack(None):
                if frame.f_code is code and frame.f_locals.get("join"):
                    return frame.f_locals.get("nprocs")
        return None

    def _announce(self, process: Any) -> _Setup | None:
        member = self.member
        if member.rank is not None:  # a rank's children are its own affair
            return None
        if not _is_library_worker(process):
            process.ddplab_child = child = self._next_child(process)
            member.tell(Starting(child))
            if os.getpid() == self._main_pid:
                member.child = Child(child.batch, None)
        return _Setup(Children, member.folder)

    def _next_child(self, process: Any) -> Child:
        target = getattr(process, "_target", None)
        target = getattr(target, "func", target)  # of a partial
        key = getattr(target, "__qualname__", type(process))
        last = self._latest.get(key)
        if _by_spawn(process) and process._args[1] == 0:
            child = Child(self._new_batch(), 0, by_spawn=True, at_most=self._at_most())
        elif last is None:
            child = Child(self._new_batch(), 0)
        else:
            child = replace(last, index=(last.index or 0) + 1)
        self._latest[key] = child
        return child

    def _join(self, original: Any, process: Any, timeout: float | None = None) -> None:
        original(process, timeout)
        if child := getattr(process, "ddplab_child", None):
            self._latest.clear()
            if process.exitcode:
                self.member.tell(Left(child, process.pid, Died(process.exitcode), reaped=True))

    def _bootstrap(self, original: Any, process: Any, *args: Any, **kwargs: Any) -> int:
        """The whole life of a child, which gives its exit code."""
        if not (child := getattr(process, "ddplab_child", None)):
            return original(process, *args, **kwargs)
        self.member.become(child)
        self._latest.clear()
        pdb_prompt.name_this_process("a child process")
        if child.by_spawn:  # torch's wrapper would turn an error into an exit code
            process._args = (partial(self._run, process._args[0]), *process._args[1:])
        else:
            process.run = partial(self._run, process.run)
        code = original(process, *args, **kwargs)
        if self.member.rank is not None:
            if self._first_pid == os.getpid():  # not forked, so Python would shut down
                interpreter.run_exit_handlers()
                interpreter.flush_files()
            os._exit(code)  # the recorder holds the groups: see `ddplab.safe_exit`
        return code

    def _run(self, function: Callable[..., Any], *args: Any) -> None:
        member = self.member
        try:
            function(*args)
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                member.end(ending_of(error, member.sites))
                if member.rank is not None:
                    threading.Event().wait()  # the launcher reports it, and ends every process
                raise
        member.end(Returned(b""))
        member.wait_for_peers()


def refuse_own_ranks() -> None:
    """In a rank that ddplab started: turn the hang of a second set of ranks into an error."""

    def choose(process: Any) -> _Setup | None:
        if _is_library_worker(process) or find("torch.distributed:is_initialized")():
            return None
        return _Setup(_refuse_groups, os.getpid())

    _set_up_children(choose)
    _refuse_groups(os.getpid())


def _refuse_groups(rank_pid: int) -> None:
    def create_store(original: Any, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != rank_pid and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            raise RuntimeError(_USE_OWN_RANKS)
        return original(*args, **kwargs)

    patch(CREATE_STORE, lambda original: partial(create_store, original))
