"""Timing a step, judged with a scripted clock and the trace."""

import math
from itertools import cycle, pairwise
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, briefly
from ddplab.instrument.patching import patch
from ddplab.trace.events import GROUP_CREATION, Call

# Marks in the trace are broadcasts of these sizes in a group of one.
_READING, _STEP, _NEXT_CASE = 1, 2, 3
# No rank gets past these before all have arrived; nor past one of each of the next two kinds.
_LINES_UP = ("barrier", "monitored_barrier", "all_", "reduce_scatter")
_TO_ONE, _FROM_ONE = ("reduce", "gather"), ("broadcast", "scatter")
_DRAWS = 500  # a few are enough, except on one rank, where some mistakes make no difference


class GradientsAreOff(Exception):
    """`step` was called where a real training step would fail."""


_NO_GRADIENTS = Crash(
    raised(GradientsAreOff),
    "it calls `step` with gradients turned off.",
    "A training step has a backward pass, which fails under no_grad or inference_mode.",
    show="nothing",
)


class ScriptedTimes:
    """How long each call of `step` seems to take, by rank. The warm-up comes first."""

    def __init__(self, trial: Trial, warmup: int, repeats: int) -> None:
        self.warmup, self.repeats = warmup, repeats
        self.seconds = [
            [trial.randint(100, 900) / 1000 + 2 * (i < warmup) for i in range(warmup + repeats)]
            for _ in trial.ranks
        ]
        self.seconds[-1][warmup + trial.randint(0, repeats - 1)] += 4  # something else ran
        self.timed = [own[warmup:] for own in self.seconds]
        self.step_time = median(map(max, zip(*self.timed, strict=True)))

    def near_misses(self) -> dict[str, float]:
        """What each plausible mistake would return."""
        steps = list(zip(*self.timed, strict=True))
        slowest, averages = list(map(max, steps)), map(mean, steps)
        with_warmup = map(max, zip(*self.seconds, strict=True))
        return {
            "the warm-up counts towards the result.": median(with_warmup),
            "it returns the mean, which one disturbed step can ruin.": mean(slowest),
            "it returns the best step, not the typical one.": min(slowest),
            "it returns the worst step, not the typical one.": max(slowest),
            "it takes the median first, and the slowest rank second.": max(map(median, self.timed)),
            "it averages over the ranks, but a step lasts until all are done.": median(averages),
            "it adds up the ranks' times, though they work side by side.": median(map(sum, steps)),
        }


def _time_by_script(answer: Answer, cases: list[tuple[int, int, list[float]]]) -> list[Any]:
    """Each case is a warm-up, a number of repeats, and the seconds of this rank's steps."""
    alone, _ = dist.new_subgroups(1)
    # Clocks on different machines don't agree, and float32 can't hold a reading of one.
    now = 1e6 * (1 + dist.get_rank())
    # The trace shows a wait only if it has no time limit.
    patch("torch.distributed:Work.wait", lambda wait: lambda work, timeout=None: wait(work))

    def mark(kind: int) -> None:
        dist.broadcast(torch.zeros(kind), dist.get_rank(), alone)

    def clock() -> float:
        mark(_READING)
        return now

    def step() -> None:
        nonlocal now
        if not torch.is_grad_enabled():
            raise GradientsAreOff
        mark(_STEP)
        now += next(durations)

    results = []
    for warmup, repeats, seconds in cases:
        mark(_NEXT_CASE)
        durations = cycle(seconds)
        results.append(answer(step, warmup, repeats, clock))
    return results


@exercise(
    hints=[
        "Write it for one process first: a loop that warms up, then a loop that notes `clock() - "
        "start` for each call. What must happen just before `start` is read?",
        "Each rank ends up with a list of times. A collective works on a tensor element by "
        "element, so one call can find the slowest rank of every step.",
        "In the timed loop: barrier, read the clock, step, read the clock. Afterwards put the "
        "times in a tensor, `all_reduce` it with `ReduceOp.MAX`, and take `.median().item()`.",
    ],
)
def time_step(trial: Trial) -> None:
    sizes = [(2, 5), (trial.randint(3, 4), 2 * trial.randint(3, 5) + 1)]
    cases = [*(_telling_times(trial, *size) for size in sizes), ScriptedTimes(trial, 0, 1)]
    scripts = PerRank([(c.warmup, c.repeats, c.seconds[r]) for c in cases] for r in trial.ranks)
    by_rank = trial.run(_time_by_script, scripts, crashes=[_NO_GRADIENTS]).results
    traces = [_split(calls, _NEXT_CASE)[1:] for calls in trial.trace]
    seen = "A few steps took thousands of them."
    expect(all(len(own) == len(cases) for own in traces), "it makes far too many calls.", seen)
    for number, times in enumerate(cases):
        for rank, own in enumerate(traces):
            _judge_method(rank, own[number], times)
        results = [own[number] for own in by_rank]
        expect_type(results, float, advice="A tensor's .item() is one.")
        _judge_step_time(results, times)


def _telling_times(trial: Trial, warmup: int, repeats: int) -> ScriptedTimes:
    """Times on which no known mistake gives the right result, or another mistake's."""
    for _ in range(_DRAWS):
        times = ScriptedTimes(trial, warmup, repeats)
        values = sorted([times.step_time, *times.near_misses().values()])
        if all(b - a > 0.004 for a, b in pairwise(values)):
            break
    return times


def _mark_of(call: Call) -> int | None:
    """None for a call of the answer's own."""
    is_mark = call.op == "broadcast" and len(call.group.ranks) == 1
    return math.prod(call.shapes[0]) if is_mark else None


def _split(calls: list[Call], mark: int) -> list[list[Call]]:
    """The calls before, between and after the marks of this kind."""
    places = [place for place, call in enumerate(calls) if _mark_of(call) == mark]
    return [calls[start + 1 : end] for start, end in pairwise([-1, *places, len(calls)])]


def _judge_method(rank: int, calls: list[Call], times: ScriptedTimes) -> None:
    warmup, repeats = times.warmup, times.repeats
    gaps = _split([call for call in calls if call.op not in GROUP_CREATION], _STEP)
    if len(gaps) - 1 != warmup + repeats:
        raise Wrong(
            "`step` is called the wrong number of times.",
            f"With warmup={warmup} and repeats={repeats}, rank {rank} called it {len(gaps) - 1} "
            "times. The timed calls come on top of the warm-up.",
        )
    rule = f"Every rank times its own calls, with the clock that it was given. Rank {rank} didn't."
    expect(_READING in map(_mark_of, calls), "a rank never reads `clock`.", rule)
    timed = {
        f"timed call {number} of {repeats} on rank {rank}": sides
        for number, sides in enumerate(pairwise(gaps[warmup:]), 1)
    }
    for where, sides in timed.items():
        seen = f"The clock isn't read on both sides of {where}. A median needs each call's time."
        read = all(_READING in map(_mark_of, side) for side in sides)
        expect(read, "the calls aren't timed one by one.", seen)
    for where, (before, after) in timed.items():
        for side, call in (("before", before[-1]), ("after", after[0])):
            if _mark_of(call) is None:
                mistake = f"the clock is running during a collective {side} the step."
                seen = f"In {where}, the {call.op} stands between the two readings ({call.site})."
                raise Wrong(mistake, seen, "Its time would count as the step's.")
        if not _line_up(before, len(times.seconds)):
            raise Wrong(
                "the ranks don't start together.",
                f"Nothing lines them up before {where}. An asynchronous call would do so only at "
                "its wait().",
                "A rank that is early would count its wait for the others as part of the step.",
            )


def _line_up(calls: list[Call], world_size: int) -> bool:
    """Whether these calls make a rank wait for all others, before the last of them starts."""
    among_all = [call for call in calls if len(call.group.ranks) == world_size]
    over = [call.op for call in among_all if call.end is not None and call.end <= calls[-1].start]
    there_and_back = any(a in _TO_ONE and b in _FROM_ONE for a, b in pairwise(over))
    return there_and_back or any(op.startswith(_LINES_UP) for op in over)


def _judge_step_time(results: list[float], times: ScriptedTimes) -> None:
    if all(close(result, times.step_time) for result in results):
        return
    seen = [f"Rank {rank}'s timed calls took {briefly(t)}." for rank, t in enumerate(times.timed)]
    seen.append(f"The ranks returned {briefly(results)}.")
    if not all(close(result, results[0]) for result in results):
        raise Wrong("the ranks return different times.", *seen, "The job has one step time.")
    fitting = [miss for miss, value in times.near_misses().items() if close(results[0], value)]
    if len(fitting) == 1:
        raise Wrong(fitting[0], *seen)
    wanted = f"In the clock's own unit, that is {brief(times.step_time)}."
    raise Wrong("the result is not the median of the steps' times.", *seen, wanted)
