"""Running practice questions on real ranks, with each result kept for the next build."""

import hashlib
import json
import sys
from contextlib import chdir, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from ddplab.course import PACKAGE
from ddplab.course.atomic import replace_file
from ddplab.quiz import runner
from ddplab.quiz.model import Experiment
from ddplab.quiz.runner import ExperimentResult

from . import SiteError


class CachedRuns:
    """A result is reused until its experiment, ddplab's code, torch or Python changes."""

    def __init__(self, folder: Path) -> None:
        self.torch = version("torch")
        self.made = self.reused = 0
        self._folder = folder.absolute()
        code = [path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py"))]
        self._software = _digest([self.torch, sys.version_info[:2], code])

    def result(
        self, experiment: Experiment, must_succeed: bool, advise: bool = False
    ) -> ExperimentResult:
        """A run that should have succeeded and didn't is an error, and isn't kept."""
        file = self._folder / f"{_digest([asdict(experiment), advise])}.json"
        with suppress(OSError, ValueError, LookupError, TypeError):  # missing, outdated or damaged
            kept = ExperimentResult(**json.loads(file.read_bytes())[self._software])
            if kept.succeeded or not must_succeed:
                self.reused += 1
                return kept

        with TemporaryDirectory() as scratch, chdir(scratch):  # a question may write files
            result = runner.run(experiment, advise)
        if must_succeed and not result.succeeded:
            raise SiteError(
                f"this code should succeed, and didn't.\n\n{experiment.code}\n\n{result.text}"
            )
        replace_file(file, json.dumps({self._software: asdict(result)}).encode())
        self.made += 1
        return result


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:32]
