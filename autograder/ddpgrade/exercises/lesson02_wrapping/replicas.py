"""Finding out whether the replicas are equal."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ddpgrade.exercises.lesson02_wrapping.models import (
    first_change,
    small_network,
    snapshot,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief, listed


def _compare_each(answer: Answer, rounds: list[list[nn.Module]]) -> list[tuple[Any, str | None]]:
    outcomes = []
    for model in map(mine, rounds):
        before = snapshot(model)
        names = answer(model)
        outcomes.append((names, first_change(before, snapshot(model))))
    return outcomes


_NOT_THE_MEAN = (
    "If you compare with a sum or a mean, remember that it is rounded: it can differ from copies "
    "that are equal, and equal a copy that differs. Compare the copies themselves."
)
_LAST_BIT = "it misses a difference in the last bit."


def _explain_compare(error: LaunchError) -> Wrong | None:
    if not any(word in error.diagnosis.cause for word in ("Long", "AVG")):
        return None
    return Wrong(
        "it treats an integer buffer as floats.",
        *str(error).splitlines(),
        "BatchNorm counts its batches in an int64. A mean won't do for the floats either, since "
        "it is rounded. Compare the copies themselves.",
    )


def _shift(tensor: torch.Tensor) -> None:
    tensor.add_(1)


def _swap(tensor: torch.Tensor) -> None:
    tensor.copy_(tensor.flip(0))


def _nudge(tensor: torch.Tensor) -> None:
    last = tensor.view(-1)[-1:]
    last.copy_(last.nextafter(last + 1))


@exercise(
    hints=[
        "Take one tensor at a time, in the same order on every rank. model.state_dict() has the "
        "parameters and the buffers, by name.",
        "A rank that compares its tensor with rank 0's learns only about itself, and a sum or a "
        "mean can hide a difference or round one into being. Which collective shows every rank "
        "all the copies, and changes none?",
        "For each name and tensor, all_gather into a list of torch.empty_like tensors. Keep the "
        "name unless torch.equal holds between the first copy and each of the others.",
    ],
)
def unequal_tensors(trial: Trial) -> None:
    model, last = small_network(trial, trial.randint(3, 6)), trial.world_size - 1
    # Which rank is the odd one, in which tensors and how; and the mistake, if that goes unseen.
    cases: list[tuple[int, list[str], Callable[[torch.Tensor], None], str]] = [
        (0, [], _shift, ""),
        *((rank, ["0.weight"], _shift, "it misses a parameter.") for rank in range(last, -1, -1)),
        (last, ["0.bias", "2.weight", "3.weight"], _shift, "it misses some of the tensors."),
        (last, ["3.bias"], _shift, "it misses a frozen parameter."),
        (last, ["2.running_var", "2.num_batches_tracked"], _shift, "it misses a buffer."),
        (last, ["2.bias"], _swap, "it misses the same values in another order."),
        (last, ["3.weight"], _nudge, _LAST_BIT),
    ]
    rounds = []
    for odd, names, change, _ in cases:
        rounds.append([model] * trial.world_size)
        rounds[-1][odd] = copy.deepcopy(model)
        for name in names:
            change(rounds[-1][odd].state_dict()[name])
    # Each case gets a model of its own, so that an answer that spoils one spoils no other.
    rounds = [[copy.deepcopy(replica) for replica in replicas] for replicas in rounds]
    by_rank = trial.run(_compare_each, rounds, explain=_explain_compare).results
    if last and all(
        isinstance(names, list) and not names and not changed
        for own in by_rank
        for names, changed in own
    ):
        raise Wrong(
            "it never finds a difference.",
            f"Every rank returned [], even when rank {last} differed in 0.weight.",
            "Print what you compare. `[tensor] * n` is one tensor repeated in the list, so "
            "each rank's copy overwrites the one before.",
        )
    by_case = zip(*by_rank, strict=True)
    for (odd, names, _, if_unseen), outcomes in zip(cases, by_case, strict=True):
        results, changed = zip(*outcomes, strict=True)
        expect_type(results, list, "a list of names")
        for rank, result in enumerate(results):
            if not all(isinstance(name, str) for name in result):
                raise Wrong("the list must hold names.", f"Rank {rank} returned {brief(result)}.")
            if changed[rank]:
                raise Wrong(
                    "it changes the model that it should only look at.",
                    f"On rank {rank}, {changed[rank]} is not what it was. Collectives work in "
                    "place, and a state dict's tensors are the model's own.",
                )
        _judge_names(results, names if last else [], odd, if_unseen)


def _judge_names(results: tuple[list[str], ...], names: list[str], odd: int, unseen: str) -> None:
    wrong = [rank for rank, result in enumerate(results) if sorted(result) != sorted(names)]
    if not wrong:
        return
    result = results[wrong[0]]
    truth = f"Rank {odd} differs in {listed(names)}" if names else "The replicas are equal"
    seen = f"{truth}, and rank {wrong[0]} of {len(results)} returned {result}."
    if unseen == _LAST_BIT and not any(set(own) - set(names) for own in results):
        raise Wrong(unseen, seen, "The test must be exact, with no tolerance.", _NOT_THE_MEAN)
    if len(wrong) < len(results):
        raise Wrong("only some ranks find the difference.", seen, "They must all learn of it.")
    if set(result) == set(names):
        raise Wrong("it lists a name more than once.", seen)
    if set(result) - set(names):
        raise Wrong("it reports tensors that are equal.", seen, _NOT_THE_MEAN)
    raise Wrong(unseen, seen)
