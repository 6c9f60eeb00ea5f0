"""What the reader of a recorded job's report must know besides: its state, and what is unknown."""

from collections.abc import Iterator, Mapping

from ddplab.analysis.diagnosis import name_ranks
from ddplab.analysis.stored.fates import Fate, RankState
from ddplab.analysis.words import listed
from ddplab.trace.events import Rank
from ddplab.trace.record_reader import RankRecord

_FATES = {
    Fate.RUNNING: "Still running",
    Fate.RETURNED: "Finished",
    Fate.FAILED: "Failed",
    Fate.SILENT: "No sign of life, and no end recorded, as after SIGKILL or in a copied file",
    Fate.TIMED_OUT: "Ended in the backend's timeout",
    Fate.LOST_PEER: "Ended after a wait had failed, as it does when a peer has gone",
    Fate.TERMINATED: "Ended by SIGTERM or an interrupt, as torchrun ends a failed rank's peers",
    Fate.ABORTED: "Aborted, as by gloo at a mismatch or by NCCL at its timeout",
}
_SKEW_WORTH_SAYING = 0.5
_PLACES_SHOWN = 4


def fate_notes(states: Mapping[Rank, RankState]) -> Iterator[str]:
    for fate, words in _FATES.items():
        if ranks := [rank for rank, state in states.items() if state.fate is fate]:
            yield f"{words}: {name_ranks(ranks)}."


def quiet_notes(states: Mapping[Rank, RankState], seconds: float) -> Iterator[str]:
    """Where ranks stand that have done nothing for a while, though no hang is diagnosed."""
    places: dict[str, list[Rank]] = {}
    for rank, state in states.items():
        if state.fate in (Fate.RUNNING, Fate.SILENT) and state.site and state.still >= seconds:
            places.setdefault(f"{state.site}  {state.site.text}".strip(), []).append(rank)
    for place, ranks in list(places.items())[:_PLACES_SHOWN]:
        still = min(states[rank].still for rank in ranks)
        yield f"No call or step for {still:.0f} s on {name_ranks(ranks)}, last seen at {place}"


def file_notes(
    records: Mapping[Rank, RankRecord], states: Mapping[Rank, RankState], world_size: int
) -> Iterator[str]:
    if missing := set(range(world_size)) - records.keys():
        yield f"No readable file, so nothing is known of {name_ranks(missing)}."
    cut: dict[str | None, list[Rank]] = {}
    for rank in sorted(records.keys() - states.keys()):
        pulse = records[rank].pulse
        cut.setdefault(pulse.failure if pulse else None, []).append(rank)
    for failure, ranks in cut.items():
        why = f" Writing stopped at {failure}." if failure else ""
        yield f"The record of {name_ranks(ranks)} is cut short, so its end is unknown.{why}"
    if len(states) < world_size:
        yield "A hang or a silent bug can be missed where a rank is unknown."
    if damaged := [rank for rank, record in records.items() if record.damaged]:
        yield f"Observations of {name_ranks(damaged)} are damaged, so a finding can be missed."
    if unknown := {name for record in records.values() for name in record.unknown}:
        yield f"A newer ddplab also recorded {listed(sorted(unknown))}, which this one can't read."
    if any(record.tally for record in records.values()):
        yield "Only the first and the latest calls are kept, and those between were not compared."
    pulses = (record.pulse for record in records.values() if record.pulse)
    if left_out := {kind for pulse in pulses for kind in pulse.left_out}:
        yield (
            f"The files had no room for every observation ({listed(sorted(left_out))}), so a "
            "silent bug that began late can be missed."
        )
    if len(states) == world_size and not any(r.first or r.latest for r in records.values()):
        yield "No process group was seen. Processes that the script starts are not recorded."


def clock_notes(records: Mapping[Rank, RankRecord], errors: Mapping[Rank, float]) -> Iterator[str]:
    if errors and (skew := max(errors.values()) - min(errors.values())) >= _SKEW_WORTH_SAYING:
        yield f"The ranks' clocks were up to {skew:.1f} s apart, and times are corrected for that."
    if unknown := records.keys() - errors.keys():
        yield f"The clock of {name_ranks(unknown)} couldn't be compared with the others'."
