"""The method of a measurement, judged with a scripted clock and the order of the trace."""

import itertools
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief, briefly
from ddplab.trace.events import GROUP_CREATION, Call

# The clock and the step leave marks in the trace: broadcasts of these sizes in a group of one.
_READING, _STEP = 1, 2
_LINES_UP = ("barrier", "monitored_barrier", "all_reduce", "all_gather", "all_to_all")
_DRAWS = 500  # a few are enough, except on one rank, where some mistakes make no difference

Event = int | Call  # a mark, or a call of the answer's own


class GradientsAreOff(Exception):
    """`step` was called where a real training step would fail."""


@dataclass(frozen=True)
class Script:
    """How long each call of `step` seems to take, by rank. The warm-up comes first."""

    warmup: int
    repeats: int
    seconds: list[list[float]]

    @property
    def timed(self) -> list[list[float]]:
        return [own[self.warmup :] for own in self.seconds]

    @property
    def slowest(self) -> list[float]:
        return [max(step) for step in zip(*self.timed, strict=True)]


def _time_scripted(answer: Answer, script: Script) -> Any:
    alone, _ = dist.new_subgroups(1)
    durations = itertools.cycle(mine(script.seconds))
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

    return answer(step, script.warmup, script.repeats, clock)


def _explain(error: LaunchError) -> Wrong | None:
    if GradientsAreOff.__name__ not in str(error):
        return None
    return Wrong(
        "it calls `step` with gradients turned off.",
        "A training step has a backward pass, which fails under no_grad or inference_mode.",
    )


def _slips(script: Script) -> dict[str, float]:
    """What each plausible mistake would return."""
    steps = list(zip(*script.timed, strict=True))
    with_warmup = [max(step) for step in zip(*script.seconds, strict=True)]
    return {
        "the warm-up counts towards the result.": median(with_warmup),
        "it returns the mean, which one disturbed step can ruin.": mean(script.slowest),
        "it returns the best step, not the typical one.": min(script.slowest),
        "it returns the worst step, not the typical one.": max(script.slowest),
        "it takes the median first, and the slowest rank second.": max(map(median, script.timed)),
        "it averages over the ranks, but a step lasts until all are done.": median(
            map(mean, steps)
        ),
        "it adds up the ranks' times, though they work side by side.": median(map(sum, steps)),
    }


def _script(trial: Trial, warmup: int, repeats: int) -> Script:
    """Times for which no mistake happens to give the right result, or another mistake's."""
    for _ in range(_DRAWS):
        seconds = [
            [trial.randint(100, 900) / 1000 + 2 * (i < warmup) for i in range(warmup + repeats)]
            for _ in range(trial.world_size)
        ]
        seconds[-1][warmup + trial.randint(0, repeats - 1)] += 4  # something else ran
        script = Script(warmup, repeats, seconds)
        results = sorted([median(script.slowest), *_slips(script).values()])
        if all(b - a > 0.004 for a, b in itertools.pairwise(results)):
            break
    return script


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
        script = _script(trial, warmup, repeats)
        run = trial.run(_time_scripted, script, explain=_explain)
        for rank, calls in enumerate(run.trace):
            _judge_method(rank, _events(calls), script)
        expect_type(run.results, float, "a float", "A tensor's .item() is one.")
        _judge_result(run.results, script)


def _events(calls: list[Call]) -> list[Event]:
    return [
        call.shapes[0][0] if call.op == "broadcast" and len(call.group.ranks) == 1 else call
        for call in calls
        if call.op not in GROUP_CREATION
    ]


def _judge_method(rank: int, events: list[Event], script: Script) -> None:
    steps = [i for i, event in enumerate(events) if event == _STEP]
    if len(steps) != script.warmup + script.repeats:
        raise Wrong(
            "`step` is called the wrong number of times.",
            f"With warmup={script.warmup} and repeats={script.repeats}, rank {rank} called it "
            f"{len(steps)} times. The timed calls come on top of the warm-up.",
        )
    if _READING not in events:
        raise Wrong(
            f"rank {rank} never reads `clock`.",
            "Every rank times its own calls, with the clock that it was given.",
        )
    edges = itertools.pairwise([-1, *steps, len(events)])
    gaps = [events[start + 1 : end] for start, end in edges][script.warmup :]
    for number, (before, after) in enumerate(itertools.pairwise(gaps), 1):
        where = f"timed call {number} of {script.repeats} on rank {rank}"
        if _READING not in before or _READING not in after:
            raise Wrong(
                "the calls aren't timed one by one.",
                f"The clock isn't read on both sides of {where}. A median needs each call's time.",
            )
        for side, neighbour in (("before", before[-1]), ("after", after[0])):
            if isinstance(neighbour, Call):
                raise Wrong(
                    f"the clock is running during the {neighbour.op} {side} the step.",
                    f"In {where}, it stands between the two readings ({neighbour.site}). "
                    "Its time would count as the step's.",
                )
        if not any(isinstance(event, Call) and event.op.startswith(_LINES_UP) for event in before):
            raise Wrong(
                "the ranks don't start together.",
                f"Nothing lines them up before {where}. A rank that is early would count its "
                "wait for the others as part of the step.",
            )


def _judge_result(results: list[float], script: Script) -> None:
    if all(close(result, median(script.slowest), 1e-3) for result in results):
        return
    seen = [
        *(f"Rank {rank}'s timed calls took {briefly(t)}." for rank, t in enumerate(script.timed)),
        f"The ranks returned {briefly(results)}.",
    ]
    if not all(close(result, results[0]) for result in results):
        raise Wrong("the ranks return different times.", *seen, "The job has one step time.")
    for mistake, value in _slips(script).items():
        if close(results[0], value, 1e-3):
            raise Wrong(mistake, *seen)
    raise Wrong(
        "the result is not the median of the steps' times.",
        *seen,
        f"In the clock's own unit, that is {brief(median(script.slowest))}.",
    )
