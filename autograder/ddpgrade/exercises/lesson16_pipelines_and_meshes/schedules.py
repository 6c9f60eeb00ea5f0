"""`gpipe` and `run_order`: one process's gradients, from stages that keep each other busy."""

import copy
from itertools import accumulate

import torch
from torch import nn

from ddpgrade.exercises.lesson16_pipelines_and_meshes.watched_stage import (
    CRITERION,
    SHAPE,
    Role,
    Seen,
    run_stage,
)
from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, LaunchError, Mismatch, hangs, raised
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.forbidden import FORBIDDEN
from ddpgrade.kit.training import Batch, gradient_of, joined
from ddpgrade.kit.words import brief, listed
from ddplab.trace.events import Call

_TOKENS = 7


def _both_send(error: LaunchError) -> bool:
    stuck = {(call.rank, call.peer) for call in error.diagnosis.calls if call.op == "send"}
    return any((peer, rank) in stuck for rank, peer in stuck)


@exercise(
    hints=[
        "`one_batch` has every line that you need. Write one loop for the forward passes and one "
        "for the backward passes. A middle stage does what both of its ranks do. Test a neighbour "
        "with `is None`, since rank 0 is false too.",
        "In the first loop, receive into a new tensor each time, and keep `(x, output)` in a list. "
        "On the last stage, keep the loss divided by `len(batches)` in place of the output.",
        "In the second loop, receive a gradient unless this is the last stage, and call "
        "`output.backward(gradient)`. Then send `x.grad` back, unless this is the first stage.",
    ],
)
def gpipe(trial: Trial) -> None:
    count = trial.randint(3, 4)
    _try(trial, ["F" * count + "B" * count] * trial.world_size, tell_order=False)


@exercise(
    hints=[
        "Loop over the letters of `order`. The body of the first loop of `gpipe` is what an `F` "
        "does, and that of the second is what a `B` does.",
        "Keep two lists: a copy of `batches`, for those that haven't begun, and the `(x, output)` "
        "of those in flight. `pop(0)` takes the oldest from either.",
        "Replace each `send` with `isend`, and put its handle in a list. Wait for the handles only "
        "after the last pass. The `recv`s stay as they are.",
    ],
)
def run_order(trial: Trial) -> None:
    stages, count = trial.world_size, trial.world_size + trial.randint(2, 3)
    ahead = [stages - 1 - stage for stage in range(stages)]
    _try(trial, ["F" * n + "FB" * (count - n) + "B" * n for n in ahead], tell_order=True)
    _try(trial, ["FFBB"] * stages, tell_order=True)


def _try(trial: Trial, orders: list[str], tell_order: bool) -> None:
    """The stages are on the ranks in an order that no answer can guess."""
    ranks = trial.randperm(trial.world_size)
    ranks = ranks[::-1] if ranks == sorted(ranks) else ranks
    with torch.random.fork_rng([]):
        stages = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in ranks]
        stages[0].insert(0, nn.Embedding(_TOKENS, 3))
    whole = trial.seeded(nn.Sequential(*stages), 1.3)
    batches = [
        (torch.randint(_TOKENS, SHAPE[:1], generator=trial.generator), trial.randn(*SHAPE))
        for _ in range(orders[0].count("F"))
    ]
    roles, padded = {}, [None, *ranks, None]
    for place, rank in enumerate(ranks):
        previous, following = padded[place], padded[place + 2]
        own = [(x if place == 0 else None, y if following is None else None) for x, y in batches]
        order = orders[place] if tell_order else None
        roles[rank] = Role(order, copy.deepcopy(stages[place]), own, previous, following)
    given = f"The stages were on ranks {listed(ranks)}, in that order."
    by_rank = PerRank(roles[rank] for rank in trial.ranks)
    run = trial.run(run_stage, by_rank, crashes=_crashes(given))
    by_stage = [run.results[rank] for rank in ranks]
    for rank, order, seen in zip(ranks, orders, by_stage, strict=True):
        _judge_order(order, seen, roles[rank])
    _judge_numbers(whole, batches, by_stage)
    for rank in ranks:
        _judge_messages(trial.trace[rank], roles[rank])


def _crashes(given: str) -> list[Crash]:
    return [
        FORBIDDEN,
        Crash(
            Mismatch.SHAPES,
            "a tensor that travels doesn't have the given shape.",
            "Send a stage's output forward, and the `.grad` of its input back.",
        ),
        Crash(
            [hangs, _both_send],
            "two neighbours each wait for the other to receive.",
            "Is the order of the passes right? Where messages cross, a send must not be waited for "
            "until later.",
            given=given,
        ),
        Crash(
            hangs,
            "a stage waits for a message that never comes.",
            "Does it use `previous` and `following`, and compare them with None? Rank 0 is a "
            "neighbour like any other.",
            given=given,
        ),
        Crash(
            raised("NoneType"),
            "it uses something that is None.",
            "Only the first stage has inputs, and only the last has targets. Compare a neighbour "
            "with None, since rank 0 is false too. A tensor has a `.grad` only if it required one "
            "before the forward pass, and only once its own backward pass is over.",
            given=given,
        ),
    ]


def _judge_order(order: str, seen: Seen, role: Role) -> None:
    passes = seen.events.replace("S", "")
    ran = f"A stage ran {passes or 'nothing'}, and should have run {order}."
    expect(passes == order, "its passes are in the wrong order, or some are missing.", ran)
    sends = {"F": role.following is not None, "B": role.previous is not None}
    wanted = "".join(letter + "S" * sends[letter] for letter in order)
    ran = f"With S for a send, a stage ran {seen.events}, and should have run {wanted}."
    expect(seen.events.count("S") == wanted.count("S"), "it must send once for each result.", ran)
    expect(seen.events == wanted, "it holds a result back, while its neighbour waits.", ran)
    allowed = max(accumulate(1 if letter == "F" else -1 for letter in order))
    kept = f"A stage kept those of {seen.most_kept} micro-batches, with {allowed} in flight."
    expect(seen.most_kept <= allowed, "a backward pass doesn't free its activations.", kept)


@torch.enable_grad()
def _judge_numbers(whole: nn.Sequential, batches: list[Batch], by_stage: list[Seen]) -> None:
    inputs, targets = joined(batches)
    (loss := CRITERION(whole(inputs), targets)).backward()
    for number, (stage, seen) in reversed([*enumerate(zip(whole, by_stage, strict=True))]):
        if not close(seen.gradient, wanted := gradient_of(stage), 1e-3):
            expect(
                not close(seen.gradient, len(batches) * wanted, 1e-3),
                "its gradients are those of the sum of the losses, and not of the mean.",
            )
            raise Wrong(
                "its gradients aren't those of one process.",
                f"The last stage with wrong ones is stage {number}, of {len(by_stage)}.",
                "Has each micro-batch a tensor of its own? Does each gradient meet the output that "
                "it belongs to? Is the loss divided once, by the number of all the micro-batches? "
                "Are no gradients cleared?",
            )
    returned = by_stage[-1].returned
    seen_loss = f"It returned {brief(returned)}, and the loss is {brief(loss.item())}."
    expect(isinstance(returned, float), "the last stage must return a float.", seen_loss)
    expect(close(returned, loss.item(), 1e-3), "the last stage returns the wrong loss.", seen_loss)


def _judge_messages(calls: list[Call], role: Role) -> None:
    for call in calls:
        seen = f"Rank {call.rank} called {call.op} at {call.site}."
        fits = call.op in ("send", "recv") and call.peer in (role.previous, role.following)
        expect(fits, "it must only send to its neighbours, and receive from them.", seen)
        expect(call.end is not None, "it returns without waiting for a message.", seen)
    for source, destination in ((role.previous, role.following), (role.following, role.previous)):
        arriving = [call for call in calls if (call.op, call.peer) == ("recv", source)]
        leaving = [call for call in calls if (call.op, call.peer) == ("send", destination)]
        for later, sent in zip(arriving[1:], leaving, strict=False):
            expect(
                (later.waited or 0) >= sent.start,
                "it waits for later micro-batches before it passes one on.",
                "The stages then take turns, and nothing is gained.",
            )
