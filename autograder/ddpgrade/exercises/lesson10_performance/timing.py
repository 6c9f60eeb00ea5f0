"""Timing a step, judged with a scripted clock and the trace; and scaling efficiency from times."""

from collections.abc import Callable
from itertools import cycle, pairwise
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import close, expect, expect_type
from ddpgrade.kit.words import brief, briefly
from ddplab.trace.events import GROUP_CREATION, Call

# The clock and the step leave marks in the trace: broadcasts of these sizes in a group of one.
_READING, _STEP = 1, 2
_LINES_UP = ("barrier", "monitored_barrier", "all_reduce", "all_gather", "all_to_all")
_DRAWS = 500  # a few are enough, except on one rank, where some mistakes make no difference

Runs = dict[int, tuple[int, float]]  # by world size: a rank's batch size, and a step's seconds


class GradientsAreOff(Exception):
    """`step` was called where a real training step would fail."""


_NO_GRADIENTS = Crash(
    raised(GradientsAreOff),
    "it calls `step` with gradients turned off.",
    "A training step has a backward pass, which fails under no_grad or inference_mode.",
    show="nothing",
)
_NO_SINGLE_RANK = Crash(
    [raised(KeyError), lambda error: (found := error.diagnosis.error) and found.message == "1"],
    "it counts on a run with one rank.",
    "It raised KeyError: 1. A large job may never have been run on so few.",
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


def _time_by_script(answer: Answer, times: ScriptedTimes) -> Any:
    alone, _ = dist.new_subgroups(1)
    durations = cycle(mine(times.seconds))
    now = 10.0 + 7 * dist.get_rank()  # clocks on different machines don't agree

    def clock() -> float:
        dist.broadcast(torch.zeros(_READING), dist.get_rank(), alone)
        return now

    def step() -> None:
        nonlocal now
        if not torch.is_grad_enabled():
            raise GradientsAreOff
        dist.broadcast(torch.zeros(_STEP), dist.get_rank(), alone)
        now += next(durations)

    return answer(step, times.warmup, times.repeats, clock)


@exercise(
    hints=[
        "Write it for one process first: a loop that warms up, then a loop that notes "
        "clock() - start for each call. What must happen just before `start` is read?",
        "Each rank ends up with a list of times. A collective works on a tensor element by "
        "element, so one call can find the slowest rank of every step.",
        "In the timed loop: barrier, read the clock, step, read the clock. Afterwards put the "
        "times in a tensor, all_reduce it with ReduceOp.MAX, and take .median().item().",
    ],
)
def time_step(trial: Trial) -> None:
    for warmup, repeats in ((2, 5), (trial.randint(3, 4), 2 * trial.randint(3, 5) + 1)):
        for _ in range(_DRAWS):  # until no mistake gives the right result, or another mistake's
            times = ScriptedTimes(trial, warmup, repeats)
            values = sorted([times.step_time, *times.near_misses().values()])
            if all(b - a > 0.004 for a, b in pairwise(values)):
                break
        results = trial.run(_time_by_script, times, crashes=[_NO_GRADIENTS]).results
        for rank, calls in enumerate(trial.trace):
            _judge_method(rank, calls, warmup, repeats)
        expect_type(results, float, advice="A tensor's .item() is one.")
        _judge_step_time(results, times)


def _judge_method(rank: int, calls: list[Call], warmup: int, repeats: int) -> None:
    events: list[int | Call] = [  # each is a mark, or a call of the answer's own
        call.shapes[0][0] if call.op == "broadcast" and len(call.group.ranks) == 1 else call
        for call in calls
        if call.op not in GROUP_CREATION
    ]
    steps = [i for i, event in enumerate(events) if event == _STEP]
    if len(steps) != warmup + repeats:
        raise Wrong(
            "`step` is called the wrong number of times.",
            f"With warmup={warmup} and repeats={repeats}, rank {rank} called it {len(steps)} "
            "times. The timed calls come on top of the warm-up.",
        )
    rule = "Every rank times its own calls, with the clock that it was given."
    expect(_READING in events, f"rank {rank} never reads `clock`.", rule)
    gaps = [events[start + 1 : end] for start, end in pairwise([-1, *steps, len(events)])]
    for number, (before, after) in enumerate(pairwise(gaps[warmup:]), 1):
        where = f"timed call {number} of {repeats} on rank {rank}"
        seen = f"The clock isn't read on both sides of {where}. A median needs each call's time."
        expect(_READING in before and _READING in after, "the calls aren't timed one by one.", seen)
        for side, neighbour in (("before", before[-1]), ("after", after[0])):
            if isinstance(neighbour, Call):
                mistake = f"the clock is running during the {neighbour.op} {side} the step."
                seen = f"In {where}, it stands between the two readings ({neighbour.site})."
                raise Wrong(mistake, seen, "Its time would count as the step's.")
        if not any(isinstance(event, Call) and event.op.startswith(_LINES_UP) for event in before):
            seen = f"Nothing lines them up before {where}."
            why = "A rank that is early would count its wait for the others as part of the step."
            raise Wrong("the ranks don't start together.", seen, why)


def _judge_step_time(results: list[float], times: ScriptedTimes) -> None:
    if all(close(result, times.step_time, 1e-3) for result in results):
        return
    seen = [f"Rank {rank}'s timed calls took {briefly(t)}." for rank, t in enumerate(times.timed)]
    seen.append(f"The ranks returned {briefly(results)}.")
    if not all(close(result, results[0]) for result in results):
        raise Wrong("the ranks return different times.", *seen, "The job has one step time.")
    for mistake, value in times.near_misses().items():
        expect(not close(results[0], value, 1e-3), mistake, *seen)
    wanted = f"In the clock's own unit, that is {brief(times.step_time)}."
    raise Wrong("the result is not the median of the steps' times.", *seen, wanted)


@exercise(
    hints=[
        "Start with one run. How many samples does one of its ranks get through in a second?",
        "Efficiency compares that number with the same number for the baseline, which is the "
        "run with the fewest ranks, wherever it stands in the dict.",
        "Make a dict of batch / seconds by world size, and divide each value by the one at "
        "min(runs).",
    ],
    world_sizes=(3,),
)
def scaling_efficiency(trial: Trial) -> None:
    def made_up(sizes: list[int], strong: bool) -> tuple[Runs, dict[int, float]]:
        """Runs, and the efficiencies that they were made from."""
        sample_seconds = trial.randint(2, 6) / 1000
        wanted = {n: 1.0 if n == min(sizes) else trial.randint(55, 95) / 100 for n in sizes}
        batches = {n: 24 * max(sizes) // n if strong else 32 for n in sizes}
        return {n: (batches[n], batches[n] * sample_seconds / wanted[n]) for n in sizes}, wanted

    n = trial.world_size + 1
    cases = [
        made_up([1, 2, 2 * n], strong=False),
        made_up([1, 2, 2 * n], strong=True),
        made_up([n, 2 * n, 4 * n], strong=False),
        made_up([4 * n, n, 2 * n], strong=True),
    ]
    by_case = trial.call_each([(runs,) for runs, _ in cases], crashes=[_NO_SINGLE_RANK])
    for (runs, wanted), results in zip(cases, by_case, strict=True):
        expect_type(results, dict)
        for result in results:
            _judge_efficiencies(runs, wanted, result)


def _judge_efficiencies(runs: Runs, wanted: dict[int, float], result: dict[Any, Any]) -> None:
    def returns(value: Callable[[int], float]) -> bool:
        return all(close(result[size], value(size)) for size in runs)

    if result.keys() != runs.keys():
        seen = f"It was given runs on {list(runs)} ranks, and returned {brief(result)}."
        raise Wrong("it must have an entry for each world size, the baseline's too.", seen)
    if others := [value for value in result.values() if not isinstance(value, int | float)]:
        raise Wrong("the efficiencies must be floats.", f"One is {brief(others[0])}.")
    if returns(lambda size: wanted[size]):
        return
    base, first = min(runs), next(iter(runs))
    misses: dict[str, Callable[[int], float]] = {
        "it compares step times, and overlooks the batch.": lambda n: runs[base][1] / runs[n][1],
        "it returns the speed-up, which grows with the ranks.": lambda n: wanted[n] * n / base,
        "it returns percentages, not fractions.": lambda n: 100 * wanted[n],
        "it is upside down: a slower run scores higher.": lambda n: 1 / wanted[n],
        "it takes each rank's batch for the whole job's.": lambda n: wanted[n] * base / n,
        "the baseline is the first run, not the smallest.": lambda n: wanted[n] / wanted[first],
        "it treats the baseline as one rank.": lambda n: wanted[n] / base,
    }
    raise Wrong(
        next((m for m, miss in misses.items() if returns(miss)), "those are not the efficiencies."),
        *(
            f"World size {size}, {batch} samples a rank in {brief(seconds)} s: it returned "
            f"{brief(result[size])}, and the efficiency is {brief(wanted[size])}."
            for size, (batch, seconds) in runs.items()
        ),
    )
