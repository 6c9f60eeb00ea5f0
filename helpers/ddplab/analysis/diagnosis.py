"""Why a launch failed, as fields and as text: the cause, each rank's evidence, what to try."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from ddplab.analysis.words import listed, text_table
from ddplab.trace.events import Call, Died, Raised, Rank, SourceLine

Kind = Literal["exception", "died", "deadlock", "mismatch", "timeout"]


class Mismatch(Enum):
    """What the ranks disagree about, in a call that should be the same on all of them."""

    OPS = auto()
    SHAPES = auto()
    DTYPES = auto()
    ROOTS = auto()
    REDUCTIONS = auto()
    MEMBERS = auto()  # of new_group
    RANK = auto()  # given to init_process_group
    WORLD_SIZE = auto()  # given to init_process_group


@dataclass(frozen=True)
class Evidence:
    """What some ranks were doing, and where."""

    ranks: tuple[Rank, ...]
    doing: str
    site: SourceLine | None = None
    note: str | None = None
    calls: tuple[Call, ...] = field(default=(), compare=False)  # those that `doing` describes

    def cells(self) -> tuple[str, str, str, str]:
        code = self.site.text if self.site else ""
        if self.note:
            code = f"{code}   ({self.note})".strip()
        return name_ranks(self.ranks) if self.ranks else "", self.doing, str(self.site or ""), code


class Problem:
    """The base of `Diagnosis` and `Finding`: a cause, evidence and advice, and their text form."""

    cause: str
    evidence: tuple[Evidence, ...]
    advice: str

    def __str__(self) -> str:
        table = text_table([evidence.cells() for evidence in self.evidence], indent="  ")
        return "\n".join(part.rstrip() for part in (self.cause, table, self.advice) if part)


@dataclass(frozen=True)
class Diagnosis(Problem):
    """Why a launch failed.

    `cause`, `evidence` and `advice` are for people to read. Code decides by the other fields.
    """

    kind: Kind
    ranks: tuple[Rank, ...]
    cause: str
    evidence: tuple[Evidence, ...] = ()
    advice: str = ""
    mismatch: Mismatch | None = None
    calls: tuple[Call, ...] = ()  # the calls that don't match, or that ranks are stuck in
    raised: Mapping[Rank, Raised] = field(default_factory=dict, hash=False)  # in rank order
    died: Mapping[Rank, Died] = field(default_factory=dict, hash=False)
    provisional: bool = False  # ranks that are still busy may yet show the cause

    @property
    def error(self) -> Raised | None:
        """The lowest rank's exception, which is the one that `cause` quotes."""
        return next(iter(self.raised.values()), None)


def name_ranks(ranks: Iterable[Rank]) -> str:
    """For example "rank 1", "ranks 0 and 2" or "ranks 0-3 and 7"."""
    runs: list[list[Rank]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts: list[str] = []
    for run in runs:
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ("rank " if sum(map(len, runs)) == 1 else "ranks ") + listed(parts)


def name_call(call: Call) -> str:
    """For example "all_reduce float32[5]" or "send float32[2] to rank 1"."""
    if call.op == "new_group":
        return f"new_group({list(call.group.ranks)})"
    words = [call.op]
    if call.shapes:
        more = f" and {len(call.shapes) - 1} more" if len(call.shapes) > 1 else ""
        words.append(f"{call.dtype}{list(call.shapes[0])}{more}")
    if call.reduction not in (None, "SUM"):
        words.append(str(call.reduction))
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    if call.op in ("send", "reduce", "gather"):
        words.append(f"to {peer}")
    elif call.op in ("recv", "broadcast", "scatter"):
        words.append(f"from {peer}")
    if call.tag:
        words.append(f"tag {call.tag}")
    if call.group.name != "0":
        words.append(f"in group {list(call.group.ranks)}")
    return " ".join(words)


def of_call(call: Call) -> Evidence:
    """The row of evidence for one rank's call."""
    note = ", from ".join(filter(None, (call.origin, call.library))) or None
    return Evidence((call.rank,), name_call(call), call.site, note, (call,))


def merged(by_rank: Mapping[Rank, Evidence]) -> tuple[Evidence, ...]:
    """One row for all the ranks that were doing the same thing, in rank order."""
    alike: dict[tuple[str, SourceLine | None, str | None], list[Rank]] = {}
    for rank, evidence in sorted(by_rank.items()):
        alike.setdefault((evidence.doing, evidence.site, evidence.note), []).append(rank)
    return tuple(
        Evidence(tuple(ranks), *what, tuple(call for r in ranks for call in by_rank[r].calls))
        for what, ranks in alike.items()
    )


def with_notes(diagnosis: Diagnosis, notes: Mapping[Rank, str | None]) -> Diagnosis:
    """The diagnosis of a timeout, with these notes on the ranks whose rows have none."""
    if diagnosis.kind != "timeout":
        return diagnosis
    rows = {
        rank: replace(
            row,
            note=row.note or notes.get(rank),
            calls=tuple(call for call in row.calls if call.rank == rank),
        )
        for row in diagnosis.evidence
        for rank in row.ranks
    }
    others = (row for row in diagnosis.evidence if not row.ranks)
    return replace(diagnosis, evidence=(*merged(rows), *others))
