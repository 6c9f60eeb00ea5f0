"""`run_until_sigterm`: every rank stops after the step in which any of them got the signal."""

import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, hangs, raised
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import listed
from ddplab.instrument.patching import patched

_STEP_SHAPE, _SMALL_BYTES = (7, 5), 64


class Terminated(BaseException):
    """Stands for SIGTERM's default, since grading takes a rank that dies of it for bad luck."""


_CRASHES = [
    Crash(
        raised(Terminated),
        "SIGTERM ends the process.",
        "Is a handler of yours in place, on every rank, before the first step?",
        show="nothing",
    ),
    Crash(
        hangs,
        "the ranks don't stop together.",
        "Only one rank got the signal, in a step or just after your collective. Does every rank "
        "make the same calls, and branch only on a result that the handler can't change?",
    ),
]


class Job(NamedTuple):
    """So many steps. In step `when`, or after the collective that follows, these get the signal."""

    steps: int
    when: int = -1
    ranks: tuple[int, ...] = ()
    late: bool = False

    def __str__(self) -> str:
        if not self.ranks:
            return f"There were {self.steps} steps, and no signal."
        moment = "just after the collective that followed" if self.late else "during"
        return f"Of {self.steps} steps, SIGTERM came {moment} `step({self.when})`."


class Outcome(NamedTuple):
    returned: Any
    begun: list[Any]
    finished: int
    restored: bool


def _run(answer: Answer, job: Job) -> Outcome:
    begun: list[Any] = []
    finished, is_mine = 0, dist.get_rank() in job.ranks

    def then_signal(wait: Callable[..., Any]) -> Callable[..., Any]:
        def waited(*args: Any, **kwargs: Any) -> Any:
            done = wait(*args, **kwargs)
            if is_mine and job.late and finished == len(begun) == job.when + 1:
                signal.raise_signal(signal.SIGTERM)
            return done

        return waited

    def step(number: Any) -> None:
        nonlocal finished
        begun.append(number)
        if len(begun) - 1 == job.when and is_mine and not job.late:
            signal.raise_signal(signal.SIGTERM)
        dist.all_reduce(torch.zeros(_STEP_SHAPE))
        finished += 1

    def previous(number: int, frame: Any) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, previous)
    with patched("torch.distributed:Work.wait", then_signal):
        returned = answer(step, job.steps)
    dist.barrier()
    return Outcome(returned, begun, finished, signal.getsignal(signal.SIGTERM) is previous)


@exercise(
    hints=[
        "Start from `stop_on_my_own_note`. Its handler is fine. What has to happen between the end "
        "of a step and the `if`?",
        "After every step, every rank puts its note into a tensor of one number, and all-reduces "
        "it. That includes the ranks with nothing to report.",
        "Leave the loop if the sum isn't 0. Keep what `signal.signal` returned, and install it "
        "again after the loop, whichever way the loop ended.",
    ],
)
def run_until_sigterm(trial: Trial) -> None:
    last, steps = trial.world_size - 1, trial.randint(5, 7)
    jobs = [Job(steps, trial.randint(1, 3), (last,)), Job(3), Job(steps, 0, (0,))]
    jobs += [Job(steps, 1, tuple(trial.ranks)), Job(2, 1, (last,))]
    jobs += [Job(steps, 1, (last,), late=True)]
    by_job = trial.run_each(_run, [(job,) for job in jobs], crashes=_CRASHES)
    taken = 0
    for job, outcomes in zip(jobs, by_job, strict=True):
        wanted = job.when + 1 if job.ranks else job.steps
        wanted += job.late and outcomes[0].finished > wanted  # it may cost one more step
        taken += wanted
        expect_type([own.returned for own in outcomes], int)
        for own in outcomes:
            _judge(job, own, wanted)
    for calls in trial.trace:
        own_calls = [call for call in calls if call.shapes != (_STEP_SHAPE,)]
        made = len(own_calls) - len(jobs)  # less the check's barriers
        seen = f"In {len(jobs)} runs with {taken} steps in all, it made {made} calls."
        note = "A call such as `all_gather_object` counts as two."
        expect(made <= taken + len(jobs), "it uses more than one collective a step.", seen, note)
        small = all(call.bytes <= _SMALL_BYTES for call in own_calls)
        expect(small, "it sends more than a note.", "One number is enough.")


def _judge(job: Job, own: Outcome, wanted: int) -> None:
    seen = f"{job} It began {len(own.begun)} and finished {own.finished}."
    expect(own.finished == len(own.begun), "it breaks off in the middle of a step.", seen)
    if own.finished > wanted and job.ranks:
        ask = "Is one rank's note enough? A handler that assigns to a variable needs `nonlocal`."
        raise Wrong("it goes on after the signal.", seen, ask)
    expect(own.finished == wanted, "it takes the wrong number of steps.", seen)
    seen = f"It passed {listed(own.begun)}." if own.begun else ""
    expect(own.begun == [*range(wanted)], "it must number the steps from 0.", seen)
    seen = f"{job} It completed {wanted}, and returned {own.returned}."
    expect(own.returned == wanted, "it doesn't return the number of completed steps.", seen)
    expect(own.restored, "it doesn't put the previous handler back.", str(job))
