"""The two outcomes of a check in a notebook: `CheckFailed`, or a note that it passed."""

import textwrap
from typing import TYPE_CHECKING

from ddplab.analysis.diagnosis import Diagnosis
from ddplab.display import Tone, error_lines, show_note

if TYPE_CHECKING:  # the kit imports torch
    from ddpgrade.kit.verdict import VerdictKind


class CheckFailed(AssertionError):
    """The answer to `exercise` isn't right yet. The other fields are those of the kit's `Wrong`."""

    def __init__(
        self,
        exercise: str,
        mistake: str,
        *evidence: str,
        kind: "VerdictKind" = "wrong",
        diagnosis: Diagnosis | None = None,
        cluster: str = "",
    ) -> None:
        super().__init__(exercise, mistake, *evidence)
        self.exercise = exercise
        self.mistake = mistake
        self.evidence = evidence
        self.kind = kind
        self.diagnosis = diagnosis
        self.cluster = cluster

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
        return error_lines(str(self))


def announce_pass(exercise: str, summary: str, tone: Tone = "pass") -> None:
    show_note(f"{exercise}: {summary}", tone)
