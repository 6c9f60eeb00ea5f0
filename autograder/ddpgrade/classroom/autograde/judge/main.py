"""The judge's process. It serves one lesson, a check at a time, until its socket closes."""

import contextlib
import inspect
import os
import shutil
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ddpgrade.checking.judging import judge
from ddpgrade.checking.registry import find
from ddpgrade.checking.verdict import CheckFailed
from ddpgrade.classroom.autograde.judge.fixed_wording import fixed_wording
from ddpgrade.classroom.autograde.judge.remote_launcher import RemoteLauncher, killed_from_outside
from ddpgrade.classroom.autograde.mirror import write_folder
from ddpgrade.classroom.autograde.scoring import CheckOutcome, failure_of
from ddpgrade.classroom.autograde.stalls import Doubt
from ddpgrade.classroom.autograde.stored_answer import AnswerFile
from ddplab import LaunchError


def main() -> None:
    connection, home = Connection(int(sys.argv[1])), Path(sys.argv[2])
    sys.path.append(os.getcwd())  # a checks.py may import the master's other files
    (home / "files").mkdir()
    tempfile.tempdir = str(home / "files")
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                match connection.recv():
                    case "load", exercises:
                        connection.send(("done", _load(exercises)))
                    case "check", *request:
                        connection.send(("done", _check(connection, home, *request)))
    finally:
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # an orderly shutdown of PyTorch takes a second and has nothing to save


def _load(exercises: list[str]) -> str | None:
    """Why the checks don't load, if they don't."""
    try:
        for exercise in exercises:
            find(exercise)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _check(
    connection: Connection, home: Path, id: str, file: str, options: dict[str, Any], theirs: str
) -> CheckOutcome:
    def ask(request: bytes) -> bytes:
        connection.send(("ask", request))
        return connection.recv_bytes()

    launcher = RemoteLauncher(file, ask, home / "files", home.name, theirs)
    write_folder(launcher.folder, {})
    torch.manual_seed(0)  # so that no verdict depends on whose work was judged before
    try:
        exercise = find(id)
        return CheckOutcome("passed", judge(exercise, AnswerFile(file), launcher, **options))
    except CheckFailed as failure:
        public = fixed_wording(failure.mistake, Path(inspect.getfile(exercise.judge)))
        doubt = Doubt.KILLED if killed_from_outside(failure.diagnosis) else launcher.doubt
        return failure_of(failure, public, doubt)
    except (LaunchError, MemoryError) as error:  # the check's own reference, not the answer
        headline = f"the check raises {type(error).__name__}."
        return CheckOutcome("exception", headline, doubt=Doubt.KILLED)
    except Exception as error:
        headline = "the check can't make sense of what it returns."
        details = f"The check raises {type(error).__name__}: {error}"
        return CheckOutcome("exception", headline, details, headline, doubt=Doubt.COULD_BE_CHANCE)
