"""Tensors that are used before a wait, and collectives that autograd doesn't know of."""

from collections.abc import Iterator

from ddplab.analysis.diagnosis import Evidence, merged, name_ranks
from ddplab.analysis.findings.finding import Detector, Finding, Level
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted
from ddplab.trace.events import Rank, SourceLine
from ddplab.trace.misuse import EarlyUse, Followed, InGraph

_LINES_SHOWN = 3


class MisuseDetector(Detector):
    """Makes a finding for each line whose calls a rank has seen misused."""

    reads = (Followed, EarlyUse, InGraph)

    def __init__(self) -> None:
        self._followed: dict[str, set[SourceLine | None]] = {"wait": set(), "backward": set()}
        self._early: dict[SourceLine | None, dict[Rank, EarlyUse]] = {}
        self._in_graph: dict[SourceLine | None, dict[Rank, InGraph]] = {}

    def add(self, rank: Rank, event: Followed | EarlyUse | InGraph) -> None:
        if isinstance(event, Followed):
            self._followed[event.until].add(event.site)
        elif isinstance(event, EarlyUse):
            self._early.setdefault(event.call_site, {}).setdefault(rank, event)
        else:
            self._in_graph.setdefault(event.call_site, {}).setdefault(rank, event)

    def findings(self, history: RunHistory) -> list[Finding]:
        early = [_used_early(self._early[site]) for site in sorted(self._early, key=_place)]
        early.sort(key=lambda finding: finding.level != "bug")
        lines = sorted(self._in_graph, key=_place)[:_LINES_SHOWN]
        return early[:_LINES_SHOWN] + [_in_graph(self._in_graph[site]) for site in lines]

    def checked(self, history: RunHistory) -> Iterator[str]:
        if lines := len(self._followed["wait"]):
            yield f"that the first asynchronous calls of {counted(lines, 'line')} are waited for"
        if lines := len(self._followed["backward"]):
            yield f"that the first collectives of {counted(lines, 'line')} cut no gradient"


def _place(site: SourceLine | None) -> tuple[str, int]:
    return (site.file, site.line) if site else ("", 0)


def _used_early(uses: dict[Rank, EarlyUse]) -> Finding:
    first = uses[min(uses)]
    calls = {rank: Evidence((rank,), own.op, own.call_site) for rank, own in uses.items()}
    used = {
        rank: Evidence((rank,), own.use, own.use_site) for rank, own in uses.items() if own.use_site
    }
    cause = (
        f"A tensor is used too early: {name_ranks(uses)} "
        f"{'read' if first.use == 'read' else 'changed'} it while its {first.op} had not been "
        "waited for."
    )
    advice = "The use races with the call. Keep the handle, and call its wait() before the use."
    if may_be_right := all(own.overtaken for own in uses.values()):
        advice = (
            "Only a later call was waited for. That is enough on NCCL, but "
            "gloo finishes calls in any order. Call each handle's wait() before the use."
        )
    evidence = (*merged(calls), *merged(used))
    level: Level = "caution" if may_be_right else "bug"
    return Finding("used-before-wait", tuple(sorted(uses)), cause, evidence, advice, level)


def _in_graph(events: dict[Rank, InGraph]) -> Finding:
    first = events[min(events)]
    calls = {rank: Evidence((rank,), own.op, own.call_site) for rank, own in events.items()}
    passes = {
        rank: Evidence((rank,), "backward", own.backward_site) for rank, own in events.items()
    }
    effect = (
        "through it as if it weren't there"
        if first.backward == "through"
        else "around it: what it returns carries no gradient"
    )
    cause = (
        f"A gradient may be lost: {first.op} was given a tensor in the autograd graph, and "
        f"backward went {effect}."
    )
    advice = (
        "If the loss depends on the result, use an autograd.Function that communicates in "
        "backward too. If no gradient is meant to pass, give the call tensor.detach()."
    )
    evidence = (*merged(calls), *merged(passes))
    return Finding("collective-in-graph", tuple(sorted(events)), cause, evidence, advice, "caution")
