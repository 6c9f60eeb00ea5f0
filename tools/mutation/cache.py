"""A lesson's outcomes so far, kept in a file so that a run can be resumed."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from ddplab.course.atomic import replace_file

from .operators import Mutant
from .running import Outcome
from .solutions import Solution

_VERSION = 1


class Cache:
    """An outcome is current while its mutant, its tests and the files in `checks` are unchanged."""

    def __init__(self, folder: Path, checks: Iterable[Path]) -> None:
        self._folder = folder / f"v{_VERSION}"
        self._checks = _digest([file.read_bytes() for file in sorted(checks)])

    def get(self, solution: Solution, mutant: Mutant, *, old_failures: bool) -> Outcome | None:
        """The current outcome. With `old_failures`, a failure under earlier checks counts too."""
        file = self._file(solution, mutant)
        if not file.exists():
            return None
        stored = json.loads(file.read_bytes())
        outcome = Outcome(**stored["outcome"])
        counts = stored["checks"] == self._checks or (old_failures and outcome.state == "failed")
        return outcome if counts and outcome.state != "undecided" else None

    def put(self, solution: Solution, mutant: Mutant, outcome: Outcome) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        stored = {"mutant": mutant.name, "checks": self._checks, "outcome": asdict(outcome)}
        replace_file(self._file(solution, mutant), json.dumps(stored).encode())

    def _file(self, solution: Solution, mutant: Mutant) -> Path:
        return self._folder / f"{_digest([solution.setup, solution.tests, mutant.source])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
