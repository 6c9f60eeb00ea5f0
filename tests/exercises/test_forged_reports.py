"""No check passes on the ranks' mere word. Here no answer runs: the reports are made up."""

import contextlib

import pytest

from ddpgrade.checking.judging import judge
from ddpgrade.kit import plain_data, trial
from ddpgrade.kit.inputs import arguments_of
from ddplab import LaunchError, Run
from ddplab.torchrun_function import Outcome
from tests.exercises.test_answers import EXERCISES, RIGHT, first_of_each, name

CLAIMS = [None, True, False, 0, 1.0, "", [], {}, ([], []), (None, None), (True, True)]
# Their results follow from the cluster's layout alone, so working them out is the answer.
SAME_FOR_EVERY_SEED = {"find_place", "pick_device"}


class Forger(trial.Launcher):
    """Each rank reports `claim(arguments)`, and the trace is that of no communication."""

    delivered = False

    def __init__(self, claim):
        self.claim = claim

    def launch(self, fn, probe, answer, args, world_size, **options):
        def report(rank):
            if probe is trial._probe_each:
                return [self.claim(arguments_of(rank, case)) for case in args[1]]
            return self.claim(arguments_of(rank, args))

        ranks = range(world_size)
        empty = [[] for _ in ranks]
        reports = [plain_data.encode(report(rank)) for rank in ranks]
        run = Run(reports, [""] * world_size, empty, empty, empty, [], [], [], 1, None, None)
        self.delivered = True
        return run

    def call_under_torchrun(self, *args, **options):
        run = self.launch(*args, **options)
        return Outcome(run.results, run.output, 0)


class Tape(trial.Launcher):
    """Records how real launches end, and then plays that back, whatever it is asked."""

    def __init__(self):
        self.endings, self.playing = [], False

    def launch(self, *args, **options):
        return self._next(super().launch, args, options)

    def call_under_torchrun(self, *args, **options):
        return self._next(super().call_under_torchrun, args, options)

    def _next(self, start, args, options):
        if not self.playing:
            try:
                self.endings.append((start(*args, **options), None))
            except LaunchError as error:
                self.endings.append((error.run, error.diagnosis))
        run, diagnosis = self.endings.pop(0) if self.playing else self.endings[-1]
        if diagnosis:
            raise LaunchError(diagnosis, run, {})
        return run


def passes(exercise, launcher, **options):
    with contextlib.suppress(Exception):  # a check that can't read a report gives no points
        return bool(judge(EXERCISES[exercise], None, launcher, **options))
    return False


@pytest.mark.lessons
@pytest.mark.parametrize("exercise", EXERCISES, ids=name)
def test_made_up_reports_fail(exercise):
    claims = {repr(claim): lambda _, claim=claim: claim for claim in CLAIMS}
    claims |= {f"argument {n}": lambda args, n=n: args[n] for n in (0, 1, -1)}
    forgers = {text: Forger(claim) for text, claim in claims.items()}
    assert [text for text, forger in forgers.items() if passes(exercise, forger)] == []
    # `passes` hides every error, and so would hide one of the forger's own.
    assert all(forgers[repr(claim)].delivered for claim in CLAIMS)


@pytest.mark.slow
@pytest.mark.parametrize("answer", first_of_each(RIGHT), ids=name)
def test_a_right_answers_reports_fail_under_another_seed(answer):
    tape = Tape()
    judge(EXERCISES[answer.exercise], answer.code, tape, world_sizes=(3,))
    tape.playing = True
    replayed = passes(answer.exercise, tape, seed=7, world_sizes=(3,))
    assert replayed == (answer.exercise in SAME_FOR_EVERY_SEED)
