"""The kernel that submissions run in: IPython's, with a record of which checks really ran.

It is started as a script, so that ddplab is first imported inside a shell, as in a notebook.
"""

import contextlib
import functools
import json
import math
import numbers
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Each is the last part of a socket file's name.
PORTS: dict[str, Any] = dict(shell_port=1, iopub_port=2, control_port=3, stdin_port=4, hb_port=5)
_OURS = ("ddpgrade", "ddplab")
_LARGEST_MESSAGE = 1 << 20


class GradingKernel:
    """Wraps IPython's kernel, and adds to each reply the checks that ran and the cell's value.

    A request's metadata may hold `prepare`, the exercises to load, or `test`, the check functions
    that a test cell calls.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.shell = kernel, kernel.shell
        self.checks: list[dict[str, Any]] = []
        self.asked_to_exit = False
        self.modules: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.execute, kernel.do_execute = kernel.do_execute, self.do_execute
        self.shell.ask_exit = lambda: setattr(self, "asked_to_exit", True)

    async def do_execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        request = self.kernel.get_parent()["metadata"]
        if "prepare" in request:
            return self.prepare(request["prepare"])
        if "test" in request:
            self.restore(request["test"])
        self.checks.clear()
        self.asked_to_exit = False
        reply = await self.execute(*args, **kwargs)
        value = _last_value(self.shell.last_execution_result) if "test" in request else None
        return reply | {"checks": self.checks, "value": value, "exit": self.asked_to_exit}

    def prepare(self, exercises: list[str]) -> dict[str, Any]:
        """Load the checks and remember them as they are, before any of the student's code."""
        try:
            import ddpgrade
            from ddpgrade.checking.registry import find

            for exercise in exercises:
                find(exercise)
        except Exception as error:
            return {"status": "error", "ename": type(error).__name__, "evalue": str(error)}
        for name in ("check", "check_answer"):
            function = getattr(ddpgrade, name)
            for module in (ddpgrade, sys.modules[function.__module__]):
                setattr(module, name, self.recorded(function))
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _OURS:
                code = {key: value for key, value in vars(module).items() if _is_code(key, value)}
                self.modules[name] = (module, code)
        # Last on the path: a student's module can be imported, and can shadow no installed one.
        sys.path.append(os.getcwd())
        return {"status": "ok"}

    def recorded(self, function: Callable[..., None]) -> Callable[..., None]:
        """`function`, with each of its outcomes added to `checks`."""
        from ddpgrade import CheckFailed

        @functools.wraps(function)
        def call(name: str, *args: Any, **kwargs: Any) -> None:
            try:
                function(name, *args, **kwargs)
            except CheckFailed as failure:
                self.checks.append({"id": name, **_describe(failure)})
                raise
            self.checks.append({"id": name, "kind": "passed"})

        return call

    def restore(self, functions: list[str]) -> None:
        """Undo whatever earlier cells did to our packages, or to how a cell is run."""
        for name, (module, code) in self.modules.items():
            sys.modules[name] = module
            vars(module).update(code)
        for name in functions:
            self.shell.user_ns[name] = self.modules["ddpgrade"][1][name]
        self.shell.ast_transformers.clear()
        self.shell.input_transformers_post.clear()
        self.shell.ast_node_interactivity = "last_expr"


def _describe(failure: Any) -> dict[str, Any]:
    error = failure.diagnosis and failure.diagnosis.error
    return {
        "kind": failure.kind,
        "raised": error.type if error else None,
        "mistake": failure.mistake,
        "headline": failure.headline,
        "details": "\n".join(failure.evidence),
    }


def _is_code(name: str, value: object) -> bool:
    return callable(value) or name == "__path__"


def _last_value(result: Any) -> bool | float | str | None:
    """The value that a cell ended in: None, a truth, a number, or else the name of its type."""
    value = result.result if result else None
    if value is None:
        return None
    if type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    if isinstance(value, numbers.Real):
        with contextlib.suppress(OverflowError):
            if math.isfinite(value):
                return float(value)
        return "number that is not finite"
    return type(value).__name__


def _shorten_messages(session: Any) -> None:
    """Cut a huge message before it leaves, so that the grader never has to hold it."""
    serialize = session.serialize

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in list(value.items())[:50]}
        if isinstance(value, list):
            return [shortened(item) for item in value[:50]]
        return value[:4000] if isinstance(value, str | bytes) else value

    def bounded(message: dict[str, Any], ident: Any = None) -> list[bytes]:
        frames = serialize(message, ident)
        if sum(map(len, frames)) > _LARGEST_MESSAGE and isinstance(message["content"], dict):
            content = shortened(message["content"]) | {"cut": True}
            return serialize(message | {"content": content}, ident)
        return frames

    session.serialize = bounded


def serve(inbox: Path) -> None:
    """Be the kernel, on sockets in `inbox`. Only the grader can reach them, so there is no key."""
    from ipykernel.kernelapp import IPKernelApp

    app = IPKernelApp.instance()
    connection = {"transport": "ipc", "ip": str(inbox / "k"), "key": "", **PORTS}
    (inbox / "kernel.json").write_text(json.dumps(connection))
    options = ["--HistoryManager.enabled=False", "--InteractiveShellApp.ignore_cwd=True"]
    app.initialize(["-f", str(inbox / "kernel.json"), *options])
    _shorten_messages(app.session)
    GradingKernel(app.kernel)
    app.start()
