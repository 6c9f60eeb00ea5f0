"""An evaluation that is shared out among the ranks, and whose scores stay apart."""

from collections.abc import Mapping

from ddplab.analysis.findings import shards
from ddplab.analysis.findings.finding import Finding
from ddplab.analysis.history import RankHistory, RunHistory
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import FSDP, Rank, Returned


def is_sharded(loops: Mapping[Rank, DataLoop], history: RunHistory) -> bool:
    """Whether the ranks ran a model, each on its own part of one dataset."""
    if len(reads := shards.indexed(loops)) < 2:
        return False
    distinct, repeated = shards.count(reads)
    is_shared_out = distinct >= reads[0].tracked - reads[0].may_drop and repeated < distinct
    return is_shared_out and all(_ran_a_model(own, history.ranks[r]) for r, own in loops.items())


def _ran_a_model(loop: DataLoop, known: RankHistory) -> bool:
    began, ended = loop.times
    phases = {span.phase for span in known.spans if began <= span.start <= ended}
    return "backward" not in phases and (loop.without_grad or "forward" in phases)


def uncombined(
    loops: Mapping[Rank, DataLoop], last_writes: Mapping[Rank, float], history: RunHistory
) -> Finding | None:
    """A caution if nothing brought the results of these sharded loops together.

    Ranks that all wrote files afterwards may have left that to another program.
    """
    ranks = {rank: history.ranks[rank] for rank in loops}
    if any(own.combined for own in loops.values()) or any(map(_gathers_at_end, ranks.values())):
        return None
    if not all(isinstance(known.ending, Returned) for known in ranks.values()):
        return None
    if all(last_writes.get(rank, -1.0) >= own.times[0] for rank, own in loops.items()):
        return None
    first = shards.indexed(loops)[0]
    cause = (
        f"An evaluation's scores are never combined: rank {min(loops)} read {first.reads} of the "
        f"{first.size} samples, and no sum or gather followed."
    )
    advice = (
        "Each rank's score covers only its own shard. Unless you combine them elsewhere, "
        "all_reduce the totals and the counts."
    )
    return shards.about_loops("uncombined-evaluation", loops, cause, advice, "caution")


def _gathers_at_end(known: RankHistory) -> bool:
    """Whether results may have been kept, and gathered when training was over."""
    trained = max((span.start for span in known.spans if span.phase == "backward"), default=0.0)
    return any(
        call.start > trained and "gather" in call.op and call.origin != FSDP
        for call in known.calls.values()
    )
