"""The analysis of a job from its ranks' files, by the same `Analyzer` as a live launch.

A launcher stops a run at its first fault. A real job goes on, into timeouts and torchrun's signals.
So the `Analyzer` first hears only of the endings that can be a cause, and of the others only if
nothing else explains the job.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from ddplab.analysis import Analysis, Analyzer
from ddplab.analysis.diagnosis import Diagnosis, name_ranks
from ddplab.analysis.history import RunHistory
from ddplab.analysis.stored import notes
from ddplab.analysis.stored.clocks import clock_errors, shifted, time_of
from ddplab.analysis.stored.fates import Fate, RankState, Sighting, fate_of_error, state_of
from ddplab.analysis.stored.gaps import unpairable
from ddplab.analysis.stored.stalls import stall
from ddplab.trace.events import COMMUNICATION, Call, Raised, Rank
from ddplab.trace.observations import Span
from ddplab.trace.record_format import PULSE_SECONDS
from ddplab.trace.record_reader import RankRecord

PATIENCE = 10.0
# Files are read at different moments, so a shorter wait may have been over by the next file.
_SHORTEST_WAIT = 0.5
# A rank that is killed stops its peers. If they went on this far, only its file had stopped.
_WENT_ON_SECONDS, _WENT_ON_CALLS = 10.0, 32
_CONSEQUENCES = (Fate.TIMED_OUT, Fate.LOST_PEER, Fate.TERMINATED, Fate.ABORTED)


@dataclass(frozen=True)
class StoredRun:
    """A recorded job's analysis, what else its reader must know, and what a timeline needs."""

    analysis: Analysis
    notes: list[str]
    history: RunHistory
    link: None = None  # a real job's is never emulated

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.analysis.diagnosis

    @property
    def trace(self) -> list[list[Call]]:
        return [known.trace for known in self.history.ranks]

    @property
    def spans(self) -> list[list[Span]]:
        return [list(known.spans) for known in self.history.ranks]


def analyze_stored(
    sightings: Mapping[Rank, Sighting], world_size: int, patience: float = PATIENCE
) -> StoredRun:
    """Ranks that have waited `patience` seconds for a busy rank count as a hang."""
    records = {rank: sightings[rank].record for rank in sorted(sightings)}
    errors = clock_errors(records)
    zero = min(record.header.began - errors.get(rank, 0) for rank, record in records.items())
    shifts = {r: record.header.began - errors.get(r, 0) - zero for r, record in records.items()}
    states = {rank: state_of(sightings[rank]) for rank in records if not records[rank].cut}
    timed = {rank: states[rank] for rank in states if rank in errors}
    for rank in _outlived_their_files(timed, shifts):
        del states[rank], timed[rank]
    _stop_at_first_timeout(timed, shifts)

    analyzer = Analyzer(world_size)
    _replay(analyzer, records, states, shifts)
    killed = _killed(states, shifts, errors)
    for rank, record in records.items():
        if state := states.get(rank):
            if state.ending and (state.fate in (Fate.RETURNED, Fate.FAILED) or rank in killed):
                analyzer.add(rank, state.ending)
        elif isinstance(error := record.ended and record.ended.ending, Raised) and (
            fate_of_error(error) is Fate.FAILED
        ):
            analyzer.add(rank, error)

    history = analyzer.history
    blind = any(gap.part == COMMUNICATION for known in history.ranks for gap in known.unwatched)
    diagnosis = analyzer.diagnosis() or (None if blind else stall(history, states, patience))
    # Last come the endings that are usually consequences, the likeliest cause first.
    for fates in ((Fate.ABORTED,), (Fate.TIMED_OUT,), (Fate.TERMINATED, Fate.LOST_PEER)):
        for rank, state in states.items() if diagnosis is None else ():
            if state.ending and state.fate in fates:
                analyzer.add(rank, state.ending)
        diagnosis = diagnosis or analyzer.diagnosis()
    diagnosis = diagnosis and _as_recorded(diagnosis, states, world_size)

    said = [*notes.fate_notes(states), *(() if diagnosis else notes.quiet_notes(states, 2.0))]
    said += [*notes.file_notes(records, states, world_size), *notes.clock_notes(records, errors)]
    return StoredRun(analyzer.result()._replace(diagnosis=diagnosis), said, history)


def _replay(
    analyzer: Analyzer,
    records: Mapping[Rank, RankRecord],
    states: Mapping[Rank, RankState],
    shifts: Mapping[Rank, float],
) -> None:
    """Everything but the endings."""
    history, add = analyzer.history, analyzer.add
    history.pairing.unpairable = unpairable(records.values())
    timed_out = any(state.fate is Fate.TIMED_OUT for state in states.values())
    for rank, record in records.items():
        known, state, shift = history.ranks[rank], states.get(rank), shifts[rank]
        latest: list[Any] = record.first
        if record.tally:
            # The first calls are only paired. As in a live run, the history has no hole in it.
            for call in record.first:
                if type(call) is Call:
                    add(rank, shifted(call, shift))
            known.issued.clear()
            known.backward_passes = record.tally.backward_passes
            latest = record.latest
        for event in state.events if state else latest:
            add(rank, shifted(event, shift))
        if not (
            state and (timed_out or state.fate is Fate.LOST_PEER or state.still >= _SHORTEST_WAIT)
        ):
            known.waiting = None
    # In turns, since a detector keeps only so much of a rank that is ahead.
    for turn in zip_longest(*(record.observations() for record in records.values())):
        for rank, observation in zip(records, turn, strict=True):
            if observation is not None:
                add(rank, shifted(observation, shifts[rank]))


def _outlived_their_files(
    states: Mapping[Rank, RankState], shifts: Mapping[Rank, float]
) -> list[Rank]:
    """The silent ranks without which a peer went on, so that they can't have been dead."""
    starts = [
        (rank, [event.start for event in state.events if type(event) is Call][-_WENT_ON_CALLS:])
        for rank, state in states.items()
    ]
    went_on = [own[0] + shifts[rank] for rank, own in starts if len(own) == _WENT_ON_CALLS]
    until = max(went_on, default=float("-inf")) - _WENT_ON_SECONDS
    return [
        r for r, s in states.items() if s.fate is Fate.SILENT and s.last_seen + shifts[r] < until
    ]


def _stop_at_first_timeout(states: Mapping[Rank, RankState], shifts: Mapping[Rank, float]) -> None:
    """Forget the calls of a rank that came only after its peers had given up on it."""
    ends = [s.last_seen + shifts[r] for r, s in states.items() if s.fate is Fate.TIMED_OUT]
    for rank, state in states.items() if ends else ():
        limit = min(ends) - shifts[rank]
        late = (n for n, e in enumerate(state.events) if type(e) is Call and time_of(e) > limit)
        if (first := next(late, None)) is not None:
            site, state.events = state.events[first].site, state.events[:first]
            state.fate = Fate.LOST_PEER if state.fate is Fate.TIMED_OUT else state.fate
            state.site, state.still = site, 0


def _killed(
    states: Mapping[Rank, RankState], shifts: Mapping[Rank, float], errors: Mapping[Rank, float]
) -> set[Rank]:
    """The silent ranks that went before the others' trouble began.

    One that went later was killed by torchrun or Slurm, for not heeding SIGTERM.
    """
    seen = {rank: state.last_seen + shifts[rank] for rank, state in states.items()}
    silent = {rank for rank, state in states.items() if state.fate is Fate.SILENT}
    trouble = [
        seen[rank]
        for rank, state in states.items()
        if state.fate in (*_CONSEQUENCES, Fate.FAILED) and rank in errors
    ]
    if trouble:
        limit = min(trouble) + 2 * PULSE_SECONDS
    elif any(state.fate in (Fate.RUNNING, Fate.RETURNED) for state in states.values()):
        return silent
    else:  # all went silent, so only one that went well before the rest stands out
        limit = max((seen[r] for r in silent if r in errors), default=0) - 3 * PULSE_SECONDS
    return {rank for rank in silent if (seen[rank] < limit if rank in errors else bool(trouble))}


def _as_recorded(
    diagnosis: Diagnosis, states: Mapping[Rank, RankState], world_size: int
) -> Diagnosis:
    """A death in the words that fit a file, which holds no exit code."""
    fates = {states[rank].fate for rank in diagnosis.died}
    if fates == {Fate.SILENT}:
        advice = (
            "No error or signal was recorded. As a guess, it got SIGKILL, perhaps because memory "
            "ran out, or its machine was lost. The launcher's log has the exit code."
        )
    elif fates == {Fate.TERMINATED}:
        advice = "No hang was seen before that. Look for a time limit or a cancelled job"
        unknown = set(range(world_size)) - states.keys()
        advice += f", or for a failure of {name_ranks(unknown)}." if unknown else "."
    else:
        return diagnosis
    return replace(diagnosis, advice=advice)
