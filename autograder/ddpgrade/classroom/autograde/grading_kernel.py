"""The kernel that submissions run in: IPython's, which also hands answers in to the judge.

The student's code can change all of this. Nothing that it says counts as a pass of a check.
"""

import contextlib
import json
import math
import numbers
import os
import reprlib
import sys
from pathlib import Path
from typing import Any

from ddpgrade.checking import UNSENDABLE
from ddpgrade.checking.judging import require_callable
from ddpgrade.checking.verdict import CheckFailed
from ddpgrade.classroom.autograde.stored_answer import StoredAnswer
from ddplab import magic
from ddplab.launcher.serialization import SerializationError

HAND_IN = "__hand_in__"  # what a test cell calls, in place of a check
# Each is the last part of a socket file's name.
PORTS: dict[str, Any] = dict(shell_port=1, iopub_port=2, control_port=3, stdin_port=4, hb_port=5)
_LARGEST_MESSAGE = 1 << 20


class GradingKernel:
    """Wraps IPython's kernel, and adds to each reply what the cell handed in, and its value.

    A request's metadata holds the cell's `label`, and `test` if it is one.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.shell = kernel, kernel.shell
        self.folder = Path.cwd()
        self.handed_in: list[dict[str, Any]] = []
        self.labels: dict[str, str] = {}  # the grader's words for "Cell 7"
        self.asked_to_exit = False
        self.execute, kernel.do_execute = kernel.do_execute, self.do_execute
        self.shell.ask_exit = lambda: setattr(self, "asked_to_exit", True)
        magic.register(self.shell)
        # Last on the path: a student's module can be imported, and can shadow no installed one.
        sys.path.append(os.getcwd())

    async def do_execute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        request = self.kernel.get_parent()["metadata"]
        if "label" in request:
            self.labels[f"Cell {self.shell.execution_count}"] = request["label"]
        if "test" in request:
            self.shell.user_ns[HAND_IN] = self.hand_in
            # An extension that changes how cells run mustn't change a test.
            self.shell.ast_transformers.clear()
            self.shell.input_transformers_post.clear()
            self.shell.ast_node_interactivity = "last_expr"
        self.handed_in, self.asked_to_exit = [], False
        reply = await self.execute(*args, **kwargs)
        value = _last_value(self.shell.last_execution_result) if "test" in request else None
        return reply | {"handed_in": self.handed_in, "value": value, "exit": self.asked_to_exit}

    def hand_in(self, call: int, function: str, id: str, answer: Any, **options: Any) -> None:
        """`options` are those that only the notebook can work out. See `scoring.HandIn`."""
        fields: dict[str, Any] = {
            "call": call,
            "id": id,
            "options": json.dumps(options, default=list),
        }
        if function == "check_answer":
            try:
                fields["value"] = json.dumps(answer)
            except (TypeError, ValueError):
                fields["text"] = reprlib.repr(answer)
        else:
            try:
                require_callable(id, answer)
                fields["file"] = StoredAnswer.of(answer, self.folder, self.labels).save()
            except CheckFailed as failure:
                fields["refusal"] = [failure.mistake, *failure.evidence]
            except SerializationError as error:
                fields["refusal"] = [UNSENDABLE, str(error)]
        self.handed_in.append(fields)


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
