"""Repairs of ranks that part without an error: in the data that they draw, or in their weights."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import Crash, Mismatch
from ddpgrade.kit.expect import close, expect, expect_type, factor_between, odd_rank
from ddpgrade.kit.training import Batch, joined, trained, weights_of
from ddpgrade.kit.words import brief, listed

KEEPS = (0.3, 0.3, 0.7, 0.0, 1.0)  # the first two show whether each call draws afresh
# Among some 3000 zeros, chance is this far off in fewer than one draw in a billion.
SHARE_TOLERANCE = 0.06
RAGGED = Crash(
    Mismatch.SHAPES,
    "it sends a tensor whose length depends on the rank's own draw.",
    "A receiver needs room of the right size. What has the same size on every rank?",
)


# The global generators: how to seed each, and how to draw from it.
GENERATORS: dict[str, tuple[Callable[[int], object], Callable[[], float]]] = {
    "torch.rand": (torch.manual_seed, lambda: torch.rand((), dtype=torch.float64).item()),
    "random.random": (random.seed, random.random),
    "numpy.random.random": (np.random.seed, np.random.random),
}


def _draw(answer: Answer, labels: Tensor, seed: int) -> tuple[list[Any], dict[str, float]]:
    """The answer's result for each of `KEEPS`, and then each global generator's next number."""
    for set_seed, _ in GENERATORS.values():
        set_seed(seed + dist.get_rank())
    results = [answer(labels.clone(), keep) for keep in KEEPS]
    return results, {name: draw() for name, (_, draw) in GENERATORS.items()}


@exercise(
    hints=[
        "Each rank draws from its own generator. Either one rank draws and tells the others, or "
        "all draw from generators that are in the same state.",
        "The list of indices has a different length on each rank, and `dist.broadcast` needs the "
        "same size everywhere. Which tensor in the function has the same size on every rank?",
        "Broadcast the random numbers before you compare them with `keep`. Or broadcast a fresh "
        "seed, and give it to a `torch.Generator` of your own.",
    ],
)
def thin_out(trial: Trial) -> None:
    labels = (trial.randn(4000 + trial.randint(0, 99)) * 0.9).long()  # some are negative
    run = trial.run(_draw, labels, trial.randint(0, 10**6), crashes=[RAGGED])
    draws, afterwards = zip(*run.results, strict=True)
    for keep, by_rank in zip(KEEPS, zip(*draws, strict=True), strict=True):
        _judge_lists(trial, by_rank, len(labels))
        chosen = labels[by_rank[0]]
        lost = int((labels != 0).sum() - (chosen != 0).sum())
        expect(not lost, "it drops samples whose label isn't 0.", f"{lost} of them are missing.")
        share = float((chosen == 0).sum() / (labels == 0).sum())
        if abs(share - keep) > SHARE_TOLERANCE:
            seen = f"With keep={keep}, it kept {share:.0%} of them."
            # What is left if a sample needs every rank's draw, or any rank's.
            blends = (keep**trial.world_size, 1 - (1 - keep) ** trial.world_size)
            if trial.trace[0] and any(abs(share - blend) < SHARE_TOLERANCE / 2 for blend in blends):
                seen += " Does one draw decide, or a blend of the ranks' draws?"
            raise Wrong("it keeps the wrong share of the zeros.", seen)
    seen = "Two calls returned the same list, so the other zeros would never be trained on."
    expect(draws[0][0] != draws[0][1], "every call keeps the same samples.", seen)
    for name in GENERATORS:
        if len({numbers[name] for numbers in afterwards}) < trial.world_size:
            raise Wrong(
                "it leaves the ranks' global generators in the same state.",
                f"Afterwards {name} gave them the same numbers, so they would share whatever they "
                "draw from it, such as their augmentations. A global seed reaches further than "
                "this function.",
            )


def _judge_lists(trial: Trial, by_rank: tuple[Any, ...], size: int) -> None:
    expect_type(by_rank, list, "a list of ints", "A tensor has .tolist().")
    for rank, kept in enumerate(by_rank):
        valid = all(type(index) is int and 0 <= index < size for index in kept)
        if not valid or kept != sorted(set(kept)):
            seen = f"Rank {rank} returned {brief(kept)}."
            raise Wrong(
                "it must return indices into `labels`, each once and in rising order.", seen
            )
    if all(kept == by_rank[0] for kept in by_rank):
        return
    lengths = [len(kept) for kept in by_rank]
    if len(set(lengths)) == 1:
        raise Wrong(
            "the lists are equally long, but hold different samples.",
            f"Each has {lengths[0]} indices. Nothing would hang, but the sampler's shards would "
            "overlap.",
        )
    seen = f"They kept {listed(lengths)} samples. Do they use the same random numbers?"
    boxed = any(call.origin == "broadcast_object_list" for call in trial.trace[0])
    unread = "broadcast_object_list changes only the list that it is given. Do you read that list?"
    raise Wrong("the ranks build different datasets.", seen, unread if boxed else "")


FEATURES, ROWS = 3, 8
# The size of the targets, and so of the loss, in each step on rank 0 and on the last rank. Rank
# 0's loss, the largest loss and the mean loss each rise in different steps.
TARGET_SIZES = ((3, 10), (4, 6), (3, 10), (4, 6), (3, 9), (8, 8), (6, 7), (3, 6), (3, 3))
# After the second step come steps with blank inputs, whose loss is exact: a tie, and a slight rise.
BLANK_SIZES = (4, 4, 4.0001)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(FEATURES, 4), nn.Linear(4, 1)

    def forward(self, inputs: Tensor) -> Any:
        """The output is 0 for a blank input, whatever the weights."""
        return self.head(self.body(inputs).tanh()) * inputs.any(dim=1, keepdim=True)


def _tune(answer: Answer, net: Net, steps: list[list[Batch]], lr: float, seed: int) -> list[Tensor]:
    """The weights at each forward pass, and at the end."""
    torch.manual_seed(seed + dist.get_rank())
    history = []
    net.register_forward_pre_hook(lambda module, _: history.append(weights_of(module)))
    answer(net, [mine(batches) for batches in steps], lr)
    return [*history, weights_of(net)]


def _batches(trial: Trial, first: int, last: int) -> list[Batch]:
    """One step's batches by rank, with targets of these sizes on the first and last rank."""
    sizes = [first, *[2] * (trial.world_size - 2), last][-trial.world_size :]
    return [(trial.randn(ROWS, FEATURES), size * trial.randn(ROWS, 1).sign()) for size in sizes]


def _tuned_alone(net: Net, steps: list[list[Batch]], lr: float, watched: slice) -> list[Tensor]:
    """One process's weights before each step and at the end.

    The loss of the `watched` rows decides on the learning rate.
    """
    previous, history = math.inf, [weights_of(net)]
    for inputs, targets in map(joined, steps):
        loss = (net(inputs) - targets).square()[watched].mean().item()
        net = trained(net, [(inputs, targets)], nn.MSELoss(), lr)
        lr, previous = lr / 2 if loss > previous else lr, loss
        history.append(weights_of(net))
    return history


@exercise(
    hints=[
        "There are three bugs, and a finding names one at a time. Mend one, run again, and "
        "note the step at which the replicas now first differ.",
        "Replicas stay equal if they start equal, get the same gradient, and make the same update "
        "from it. One bug breaks each of the three.",
        "When does DDP copy rank 0's weights? Which object must the forward pass go through? And "
        "whose loss decides on the learning rate?",
    ],
)
def fine_tune(trial: Trial) -> None:
    net = trial.seeded(Net(), shrink=3)
    steps = [_batches(trial, *sizes) for sizes in TARGET_SIZES]
    steps[2:2] = [
        [(torch.zeros(ROWS, FEATURES), torch.full((ROWS, 1), float(size)))] * trial.world_size
        for size in BLANK_SIZES
    ]
    lr = trial.randint(30, 50) / 1000
    histories = trial.run(_tune, net, steps, lr, trial.randint(0, 10**6)).results
    passes = min(map(len, histories)) - 1
    seen = f"A rank made {passes} forward passes for {len(steps)} batches."
    expect(passes >= len(steps), "it doesn't train `net` on every batch.", seen)
    _judge_replicas(histories)
    start, *_, end = histories[0]
    given, body = weights_of(net), len(weights_of(net.body))
    if not torch.equal(start[:body], given[:body]):
        raise Wrong("the body loses its weights.", "Only the head starts afresh.")
    head = slice(body, body + net.head.weight.numel())
    if torch.equal(start[head], given[head]):
        raise Wrong("the head keeps its old weights.", "It must start afresh, on all ranks alike.")
    nn.utils.vector_to_parameters(start, net.parameters())
    alone = _tuned_alone(net, steps, lr, slice(None))
    if close(end, alone[-1]):
        return
    expect(not close(end, start), "the weights never change.", "They end as they began.")
    if close(end, _tuned_alone(net, steps, lr, slice(ROWS))[-1]):
        seen = "The replicas agree, but one process would look at the loss of the whole batch."
        raise Wrong("the learning rate follows rank 0's loss.", seen)
    if close(end, _tuned_alone(net, steps, lr, slice(0))[-1]):
        raise Wrong("the learning rate never falls.", "The mean loss rose in several steps.")
    raise Wrong("the replicas agree, but not with one process.", *_parting(histories[0], alone))


def _parting(history: list[Tensor], alone: list[Tensor]) -> list[str]:
    """Evidence on the first step after which the weights are not one process's."""
    if len(history) != len(alone):  # with extra forward passes, the steps can't be paired
        return ["From the same start, one process ends with other weights."]
    step = next(i for i, own in enumerate(history) if not close(own, alone[i]))
    got, wanted = history[step] - history[step - 1], alone[step] - alone[step - 1]
    factor = factor_between(got, wanted, 0.01) if wanted.any() else None
    if factor is None:
        return [f"From the same start, they part in step {step}. Is it plain SGD on that batch?"]
    seen = f"Step {step} moved the weights {factor:.2f} times as far as one process's."
    rule = (
        "One process halves the learning rate after each step whose mean loss is above that of "
        "the step before, however slightly, and not after a tie."
    )
    return [seen, rule if step > 1 else "Does it start from `lr`?"]


def _judge_replicas(histories: list[list[Tensor]]) -> None:
    moments = [*zip(*histories, strict=False), tuple(own[-1] for own in histories)]
    for moment, replicas in enumerate(moments):
        if (rank := odd_rank(replicas)) is None:
            continue
        seen = f"Rank {rank}'s weights differed from rank 0's"
        if moment == 0:
            seen += " in the first forward pass. What changes them after DDP has copied them?"
            raise Wrong("the replicas differ before the first step.", seen)
        if torch.equal(moments[moment - 1][0], histories[0][0]):
            seen += " after one update. Were the gradients averaged?"
            raise Wrong("the replicas part in the first step.", seen)
        seen += f" in forward pass {moment + 1}. Which decision does each rank make alone?"
        raise Wrong("the replicas part after some good steps.", seen)
