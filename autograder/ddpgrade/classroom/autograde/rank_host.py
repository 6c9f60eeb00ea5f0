"""In the sandbox: start the ranks that the judge asks for, and report on them in plain data."""

import operator
import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ddpgrade.classroom.autograde.mirror import Contents, read_folder, write_folder
from ddpgrade.classroom.autograde.stored_answer import StoredAnswer
from ddplab import LaunchError, launch
from ddplab.launcher.serialization import PackedCall

SOCKET = "ranks"  # its name in the inbox
LARGEST_REPORT = 128 * 1024 * 1024


@dataclass(frozen=True)
class LaunchRequest:
    """What the judge asks for. `folder` is where the check's temporary `files` go."""

    answer_file: str
    code: bytes  # the check's function and its arguments
    under_torchrun: bool
    options: dict[str, Any]
    folder: str
    files: Contents


def serve(connection: Connection) -> None:
    while True:
        request = pickle.loads(connection.recv_bytes())
        from ddpgrade.kit import plain_data  # it imports torch, which a lesson may not need

        report = plain_data.encode(_report(request))
        if len(report) > LARGEST_REPORT:
            report = plain_data.encode(("too large", None, {}))
        connection.send_bytes(report)


def _report(request: LaunchRequest) -> tuple[str, Any, Contents]:
    """How the launch ended, what came of it, and the check's files afterwards."""
    try:
        write_folder(Path(request.folder), request.files)
        return (*_launch(request), read_folder(Path(request.folder)))
    except Exception as error:
        return "broken", type(error).__name__, {}


def _launch(request: LaunchRequest) -> tuple[str, Any]:
    from ddplab.torchrun import TorchrunError, TorchrunTimeout
    from ddplab.torchrun_function import call_under_torchrun

    answer = StoredAnswer.load(request.answer_file)
    answer.restore_surroundings()
    start: Any = call_under_torchrun if request.under_torchrun else launch
    try:
        call = PackedCall(request.code, answer.sources, [])
        return "returned", start(operator.call, call, **request.options)
    except LaunchError as error:
        return "failed", (error.run, error.tracebacks)
    except TorchrunTimeout:
        return "torchrun timed out", ""
    except TorchrunError as error:
        return "torchrun failed", str(error)
