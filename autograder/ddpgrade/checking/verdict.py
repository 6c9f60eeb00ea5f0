"""`CheckFailed`: how a check in a notebook says that an answer isn't right yet."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

from ddplab.analysis.diagnosis import Diagnosis
from ddplab.display import show_error

if TYPE_CHECKING:  # the kit imports torch
    from ddpgrade.kit.verdict import VerdictKind
    from ddplab import Run


class CheckFailed(AssertionError):
    """The answer to `exercise` isn't right yet. The other fields are those of the kit's `Wrong`.

    `run` is the check's last launch, and `card` makes the HTML that a notebook shows.
    """

    def __init__(
        self,
        exercise: str,
        mistake: str,
        *evidence: str,
        kind: "VerdictKind" = "wrong",
        diagnosis: Diagnosis | None = None,
        cluster: str = "",
        run: "Run | None" = None,
    ) -> None:
        super().__init__(exercise, mistake, *evidence)
        self.exercise = exercise
        self.mistake = mistake
        self.evidence = evidence
        self.kind = kind
        self.diagnosis = diagnosis
        self.cluster = cluster
        self.run = run
        self.card: Callable[[], str] | None = None

    @property
    def headline(self) -> str:
        """The mistake, with what the failed launch ran on: "it would hang on 3 ranks."."""
        if not self.cluster:
            return self.mistake
        return f"{self.mistake.removesuffix('.')} on {self.cluster}."

    def __str__(self) -> str:
        details = (textwrap.indent(line, "  ") for line in self.evidence)
        return "\n".join([f"{self.exercise}: {self.headline}", *details])

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of frames, which are ours, or a hidden test's.
        return show_error(str(self), self.card)
