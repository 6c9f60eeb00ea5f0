"""`Wrong`: what a check raises when it finds a mistake."""

from collections.abc import Sequence
from typing import Literal

from ddplab.analysis.diagnosis import Diagnosis, Kind

# "wrong" is a mistake that the check names, "unwritten" an untouched starter, and "unusable" an
# answer that can't be called or sent to the ranks. The others are a failed launch's kinds.
VerdictKind = Literal["wrong", "unwritten", "unusable"] | Kind


class Wrong(Exception):
    """The mistake, as a short sentence that follows the exercise's id, then lines of evidence.

    Empty lines of evidence are left out. If a launch failed, `diagnosis` says why, and `cluster`
    may say what it ran on, as in "3 ranks". That is kept apart from `mistake`, since a hidden
    test's sizes are secret.
    """

    def __init__(
        self,
        mistake: str,
        *evidence: str,
        kind: VerdictKind = "wrong",
        diagnosis: Diagnosis | None = None,
        cluster: str = "",
    ) -> None:
        super().__init__(mistake, *evidence)
        self.mistake = mistake
        self.evidence = tuple(filter(None, evidence))
        self.kind = kind
        self.diagnosis = diagnosis
        self.cluster = cluster

    def amended(
        self, *, prefix: str = "", before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> "Wrong":
        """The same verdict, with words before its mistake, or more evidence around its own."""
        return Wrong(
            prefix + self.mistake,
            *before,
            *self.evidence,
            *after,
            kind=self.kind,
            diagnosis=self.diagnosis,
            cluster=self.cluster,
        )
